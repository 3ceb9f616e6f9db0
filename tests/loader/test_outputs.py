"""Tensors and JAX arrays, half precision, and channels_last."""

import os
import pickle
import sys

import numpy as np
import pytest
from support import assert_same, noise, reference, run_python
from support.loading import RECIPE, as_numpy, augmented, numbers, pictures

import feedline as fl
from feedline import transforms as T
from feedline.loader.output import OutputConverter

os.environ["JAX_PLATFORMS"] = "cpu"


@pytest.fixture
def torch():
    return reference("torch")


@pytest.fixture
def jax():
    return reference("jax")


@pytest.fixture(params=["torch", "jax"])
def output(request):
    return reference(request.param).__name__


def test_the_values_are_numpys_and_text_stays_a_list(output):
    dataset = augmented(11).map(T.TypeCast("int32"), "label").with_columns(name=list("abcdefghijk"))
    arguments = {"seed": 0, "shuffle": True, "last": "pad", "workers": 2}
    loader = fl.Loader(dataset, 4, output=output, **arguments)
    assert type(loader.peek()["valid"]).__module__.startswith(output)
    assert_same([*map(as_numpy, loader)], list(fl.Loader(dataset, 4, **arguments)))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_nothing_is_copied(output, dtype, monkeypatch):
    made = []
    monkeypatch.setattr(OutputConverter, "stage", lambda _, batch: made.append(batch["image"]) or batch)
    images = fl.Loader(augmented(8).map(T.TypeCast(dtype)), 4, output=output).peek()["image"]
    assert (images.data_ptr() if output == "torch" else images.unsafe_buffer_pointer()) == made[0].ctypes.data


def test_a_kept_batch_is_never_overwritten(output):
    dataset = pictures(320, 32, 32).map([T.RandomHorizontalFlip(), T.ToTensor()]).keep("image")
    loader = fl.Loader(dataset, 32, shuffle=True, seed=0, output=output, workers=2)
    kept = [batch["image"][1:3] if output == "torch" else batch["image"] for batch in loader]
    copies = [np.asarray(images).copy() for images in kept]
    for _ in range(3):
        assert sum(len(batch["image"]) for batch in loader) == 320
    assert_same([np.asarray(images) for images in kept], copies)


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_half_precision_rounds_as_torch_does_and_fuses(torch, name, fuse):
    dtype, dataset = getattr(torch, name), augmented(20)
    assert T.TypeCast(dtype) == T.TypeCast(name) == T.from_json(T.TypeCast(name).to_json())
    halved = fl.Loader(dataset.map(T.TypeCast(dtype)), 20, seed=0, output="torch", fuse=fuse)
    full = fl.Loader(dataset, 20, seed=0, output="torch", fuse=False)
    assert halved.peek()["image"].dtype == dtype
    assert torch.equal(halved.peek()["image"], full.peek()["image"].to(dtype))
    assert ("> TypeCast" in halved.explain()) == fuse


def test_bfloat16_in_numpy_and_jax(jax):
    assert T.TypeCast(jax.numpy.bfloat16) == T.TypeCast("bfloat16")
    dataset = fl.from_arrays({"x": np.array([-2.5, 1.00390625, 257, 3e38], np.float32)}).map(
        T.TypeCast("bfloat16")
    )
    assert str(dataset.columns["x"]) == "bfloat16"
    assert fl.Loader(dataset, 4, output="jax").peek()["x"].dtype == jax.numpy.bfloat16
    assert dataset.map(T.TypeCast("int16")).arrays()["x"][:3].tolist() == [-2, 1, 256]


def test_bfloat16_needs_no_framework():
    script = """
        import pickle, sys, numpy as np
        cast = pickle.loads(bytes.fromhex(sys.argv[1]))
        print(cast(np.float32([1.5])).dtype, {"torch", "jax"} & set(sys.modules))
    """
    assert run_python(script, pickle.dumps(T.TypeCast("bfloat16")).hex()).stdout == "bfloat16 set()\n"


@pytest.mark.parametrize(
    "steps",
    [
        RECIPE,
        [T.PILToTensor()],
        [*RECIPE, T.RandomErasing(0.9), T.TypeCast("bfloat16")],
        [*RECIPE, T.RandomErasing(0.9, value="random")],
        [*RECIPE, lambda image: image * 2],
    ],
)
def test_channels_last_changes_the_strides_alone(torch, steps):
    dataset = pictures(11).map(steps)
    plain, loader = (
        fl.Loader(dataset, 4, seed=0, output="torch", channels_last=each) for each in (False, True)
    )
    for batch, expected in zip(loader, plain, strict=True):
        assert batch["image"].is_contiguous(memory_format=torch.channels_last)
        assert not batch["image"].is_contiguous()
        torch.testing.assert_close(batch, expected, rtol=1e-5, atol=1e-5)
    assert loader.state_dict() == plain.state_dict()


def test_channels_last_is_written_by_the_fused_kernel(torch):
    plan = fl.Loader(augmented(8), 4, output="torch", channels_last=True).explain()
    assert "batched:" not in plan
    assert "> ChannelsLast()" in plan


@pytest.mark.parametrize(
    "value", [np.int64(2**31), np.int64(-(2**31) - 1), np.uint64(2**32), np.float64(1e39)]
)
def test_a_number_that_jax_would_wrap_is_an_error(jax, value):
    dataset = fl.from_arrays({"id": np.array([0, 2**31 - 1, 0, value], value.dtype)})
    batches = iter(fl.Loader(dataset, 2, output="jax"))
    assert next(batches)["id"].dtype.itemsize == 4
    with pytest.raises(fl.DataError, match=r"column 'id' holds .*jax_enable_x64"):
        next(batches)
    with jax.enable_x64(True):
        assert fl.Loader(dataset, 4, output="jax").peek()["id"][3] == value


def test_jax_takes_a_device_a_platform_or_a_sharding(jax):
    (cpu,) = jax.devices()[:1]
    for device in (cpu, "cpu", jax.sharding.SingleDeviceSharding(cpu)):
        labels = fl.Loader(numbers(4), 2, output="jax", device=device).peek()["label"]
        assert (labels.devices(), labels.committed) == ({cpu}, True)
    for device, error in [("abacus", ValueError), (0, TypeError)]:
        with pytest.raises(error, match="device"):
            fl.Loader(numbers(4), 2, output="jax", device=device)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"output": "pytorch"}, ValueError, "output must be one of"),
        ({"device": "cpu"}, ValueError, 'Pass output="torch"'),
        ({"channels_last": True}, ValueError, 'needs output="torch"'),
        ({"output": "jax", "device": "cpu", "resident": True}, ValueError, 'needs output="torch"'),
        ({"output": "torch", "resident": True}, ValueError, "Name one"),
        ({"output": "torch", "channels_last": True}, ValueError, "T.ToTensor"),
        ({"output": "torch", "channels_last": "yes"}, TypeError, "channels_last"),
        ({"output": "torch", "device": "gpu"}, ValueError, "not one that torch knows"),
        ({"output": "torch", "device": "cuda:99"}, ValueError, "CUDA devices"),
        ({"output": "torch", "device": True}, TypeError, "device must be"),
    ],
)
def test_arguments_that_do_not_go_together(torch, arguments, error, words):
    with pytest.raises(error, match=words):
        fl.Loader(fl.from_arrays({"image": noise(4, 5, 5, 3)}), 2, **arguments)


@pytest.mark.parametrize("name", ["torch", "jax"])
def test_a_missing_framework_names_its_extra(name, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError, match=rf"pip install 'feedline\[{name}\]'"):
        fl.Loader(numbers(4), 2, output=name)
