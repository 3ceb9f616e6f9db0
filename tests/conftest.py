"""Tests talk to loopback only, and leave the user's own cache alone."""

import os

import pytest
from hypothesis import HealthCheck, settings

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
