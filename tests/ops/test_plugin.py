import ctypes
import shutil
import subprocess
from importlib import resources
from pathlib import Path

import numpy as np
import pytest
from support import absent, assert_same, joined, noise

import feedline as fl
from feedline import transforms as T

IMAGES = noise(11, 5, 7, 3)


def build(library, compiler, *flags):
    if not shutil.which(compiler):
        absent(f"there is no {compiler}")
    source, include = Path(__file__).with_name("plugin_example.c"), resources.files("feedline")
    strict = ["-Wall", "-Wextra", "-Werror", "-pedantic", "-fvisibility=hidden"]
    subprocess.run(
        [compiler, "-shared", "-fPIC", *strict, *flags, f"-I{include}", source, "-o", library], check=True
    )
    return library


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return build(tmp_path_factory.mktemp("plugin") / "libexample.so", "cc", "-std=c99")


def epoch(dataset, batch_size=4, **options):
    return joined(fl.Loader(dataset, batch_size, seed=0, **options))


def test_it_runs_directly_and_on_views_of_a_batch(library):
    op = T.Plugin(library, "add", "3")
    assert not op.random
    assert_same(op(IMAGES[0]), IMAGES[0] + 3)
    assert_same(T.Plugin(str(library), "add")(np.uint8(4)), np.array(4, np.uint8))
    dataset = fl.from_arrays({"image": IMAGES}).map([T.HWC2CHW(), T.Slice(None, slice(None, None, -2)), op])
    assert dataset.columns["image"] == fl.Spec(np.uint8, (3, 3, 7), "CHW")
    assert_same(epoch(dataset, fuse=False)["image"], IMAGES.transpose(0, 3, 1, 2)[:, :, ::-2] + 3)


def test_the_header_serves_c_plus_plus(tmp_path):
    assert_same(
        T.Plugin(build(tmp_path / "libexample.so", "c++", "-xc++"), "add", "1")(IMAGES[0]), IMAGES[0] + 1
    )


@pytest.mark.parametrize("executor", ["threads", "processes"])
def test_it_mixes_with_other_steps_on_rows_that_vary(library, executor):
    add = T.Plugin(library, "add", "1")
    steps = [
        T.RandomOrder([add, lambda image: image + 2, T.RandomChoice([add, T.Compose([add])])]),
        T.CenterCrop(3),
    ]
    dataset = fl.from_arrays({"image": [image[n % 2 : 5 - n % 2] for n, image in enumerate(IMAGES)]}).map(
        steps
    )
    assert_same(epoch(dataset, workers=1, executor=executor)["image"], IMAGES[:, 1:4, 2:5] + 4)


def test_several_inputs_and_outputs_and_a_seed_for_each_sample(library):
    op = T.Plugin(library, "sum_and_seed")
    dataset = fl.from_arrays({"a": IMAGES, "b": IMAGES[:, 0, 0]}).map(op, ["a", "b"], ["sum", "seed"])
    batch = epoch(dataset)
    assert op.random
    assert_same(batch["sum"], IMAGES.sum((1, 2, 3), np.uint64) + IMAGES[:, 0, 0].sum(1, np.uint64))
    assert_same(batch["seed"], epoch(dataset, 3)["seed"])
    assert len(set(batch["seed"])) == len(IMAGES)


def test_it_runs_without_the_gil(library):
    holds_the_gil = ctypes.pythonapi.PyGILState_Check
    assert holds_the_gil() == 1
    assert T.Plugin(library, "ask", str(ctypes.cast(holds_the_gil, ctypes.c_void_p).value))(np.uint8(9)) == 0


def test_a_failure_code_names_the_sample_which_can_be_skipped(library):
    rows = np.array([1, 2, 3, 4, 5, 0, 6], np.uint8)
    dataset = fl.from_arrays({"x": rows}).map(T.Plugin(library, "sum_and_seed"), "x", ["x", "seed"])
    with pytest.raises(fl.DataError, match="Plugin.*sample 5.*sum_and_seed failed with code -7"):
        epoch(dataset)
    with pytest.warns(match="sample 5"):
        assert epoch(dataset, on_error="skip")["x"].tolist() == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("arguments", "rows", "message"),
    [
        (["nothing"], IMAGES, "libexample.so has no symbol 'nothing'"),
        (["plain_function"], IMAGES, "not a feedline operation"),
        (["newer"], IMAGES, "version 2 of the plugin interface, but this is version 1"),
        (["idle"], IMAGES, "no apply function"),
        (["add"], IMAGES / 2, "code 2: it takes one uint8 input .given float64"),
        (["add"], ["text"], "takes bools, integers or floats"),
        (["confused", "count"], IMAGES, "1 to 8 outputs, not 99"),
        (["confused", "dtype"], IMAGES, "dtype -1"),
        (["confused", "rank"], IMAGES, "rank 9"),
        (["confused", "shape"], IMAGES, "negative length"),
    ],
)
def test_faults_are_clear_errors_at_map(library, arguments, rows, message):
    with pytest.raises(fl.DataError, match=message):
        fl.from_arrays({"image": rows}).map(T.Plugin(library, *arguments))


def test_a_missing_or_false_library(tmp_path):
    op = T.Plugin(tmp_path / "libabsent.so", "add")
    with pytest.raises(FileNotFoundError, match="libabsent.so"):
        op(IMAGES[0])
    op.library.write_text("not a library")
    with pytest.raises(fl.DataError, match="libabsent.so cannot be loaded"):
        op(IMAGES[0])


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ((3, "f"), TypeError),
        (("a", None), TypeError),
        (("a", "f", 3), TypeError),
        (("a", "f", "\0"), ValueError),
    ],
)
def test_bad_arguments(arguments, error):
    with pytest.raises(error, match="Plugin"):
        T.Plugin(*arguments)


def test_a_relative_path_survives_a_change_of_folder(library, monkeypatch, tmp_path):
    monkeypatch.chdir(library.parent)
    dataset = fl.from_arrays({"image": IMAGES}).map(T.Plugin(library.name, "add", "1"))
    monkeypatch.chdir(tmp_path)
    assert_same(dataset[0]["image"], IMAGES[0] + 1)


def test_json_loads_one_only_when_allowed(library):
    op = T.RandomApply([T.Plugin(library, "add", "3")])
    with pytest.raises(fl.DataError, match=r"transforms\[0\].*allow_plugins=True"):
        T.from_json(op.to_json())
    assert T.from_json(op.to_json(), allow_plugins=True) == op
