"""What many tests share."""

import importlib
import os
import subprocess
import sys
import textwrap
import warnings
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

ROOT = Path(__file__).resolve().parents[2]
MEAN, STD = (0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)


def absent(reason):
    """Skip, unless this is the run in which everything must be present."""
    if os.environ.get("FEEDLINE_TEST_EVERYTHING"):
        pytest.fail(reason)
    pytest.skip(reason, allow_module_level=True)


def shared(relative):
    """A path in the folder of real data that lies beside the checkout."""
    path = ROOT.parent / "shared" / relative
    if not path.exists():
        absent(f"../shared/{relative} is not beside the checkout")
    return path


def reference(module):
    """A heavy library to compare against."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return importlib.import_module(module)
    except ImportError:
        absent(f"{module} is not installed")


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def write_scenes(folder):
    """Images whose colours are their masks' classes."""
    for kind in "images", "masks":
        (folder / kind).mkdir(parents=True)
    for number in range(8):
        classes = (noise(6, 8, seed=number) % 3).repeat(12, 0).repeat(12 + number, 1)
        Image.fromarray(classes).save(folder / "masks" / f"{number}.png")
        Image.fromarray(np.eye(3, dtype=np.uint8)[classes] * 200).save(folder / "images" / f"{number}.jpg")


def paint(*patterns, numbers=(1, 2, 10), size=(7, 5)):
    """A file for each pattern and number, filled with that number."""
    for pattern in patterns:
        for number in numbers:
            path = Path(pattern.format(number))
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.new("L", size, number).save(path)


def numbers_of(dataset, column="mask"):
    """Of painted pairs, whose two sides must agree."""
    samples = list(dataset)
    assert [each["image"].flat[0] for each in samples] == [each[column].flat[0] for each in samples]
    return [each[column].flat[0] for each in samples]


def run_python(code, *arguments, env=None, timeout=120, check=True):
    """Run code in a new interpreter."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=timeout, env=os.environ | (env or {})
    )
    assert not (check and done.returncode), done.stderr
    return done


def assert_same(actual, expected):
    """Equal bytes, dtypes and shapes, through dicts, lists and tuples."""
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        assert_same(list(actual.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        assert type(actual) is type(expected)
        for got, wanted in zip(actual, expected, strict=True):
            assert_same(got, wanted)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


def joined(batches):
    """The batches of an epoch as one."""
    batches = list(batches)
    return {
        name: [row for batch in batches for row in batch[name]]
        if isinstance(first, list)
        else np.concatenate([batch[name] for batch in batches])
        for name, first in batches[0].items()
    }


def awkward_images():
    """Real files of every kind, less those that the default decode refuses for losing most of their content."""
    refused = "16bit.MM.cropped.tif", "16bit.cropped.tif", "multipage.tiff", "tm3n3p02.png"
    paths = sorted(shared("data/awkward-images").glob("*/*"))
    return [
        path for path in paths if path.suffix.lower() not in ("", ".txt", ".md") and path.name not in refused
    ]
