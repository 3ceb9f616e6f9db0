"""Tests talk to loopback only, and leave the user's own cache alone."""

import os

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from PIL import Image, ImageOps

os.environ |= {
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "FEEDLINE_BACKGROUND_COMPILE": "0",  # or which decoder takes a file would depend on the time
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "JAX_PLATFORMS": "cpu",
    "NO_ALBUMENTATIONS_UPDATE": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}

# The first example compiles kernels, so time says nothing about a test.
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The fuzzer is one test of minutes, which must not be left to run alone at the end."""
    items.sort(key=lambda item: item.path.name != "test_fuzz.py")


@pytest.fixture(autouse=True, scope="session")
def _own_cache_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEEDLINE_CACHE", str(tmp_path_factory.mktemp("feedline-cache")))
        yield


@pytest.fixture
def truncating_pillow(monkeypatch):
    """Give Pillow the rounding of its releases up to 13.0, which our transforms keep."""
    from feedline.interop.pillow_releases import rounds_blends

    def blend(first, second, alpha):
        base = np.asarray(first, np.float32)
        blended = base + np.float32(alpha) * (np.asarray(second, np.float32) - base)
        return Image.fromarray(blended.clip(0, 255).astype(np.uint8))

    def autocontrast(image):
        def stretch(band):
            low, high = band.getextrema()
            scale = 255 / (high - low) if high > low else None
            return band.point(lambda level: int(level * scale - low * scale) if scale else level)

        return Image.merge(image.mode, [*map(stretch, image.split())])

    if rounds_blends():
        monkeypatch.setattr(Image, "blend", blend)
        monkeypatch.setattr(ImageOps, "autocontrast", autocontrast)
