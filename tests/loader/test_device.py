"""Steps that run in torch give the CPU's draws and values. The tests also run on a GPU, if there is one."""

import pickle
import random

import numpy as np
import pytest
from support import MEAN, STD, noise, reference
from support.loading import RECIPE, augmented, numbers, pictures

import feedline as fl
from feedline import transforms as T

CONVERT = [T.ToTensor(), T.Normalize(MEAN, STD)]


@pytest.fixture
def torch():
    return reference("torch")


@pytest.fixture(params=["cpu", "cuda"])
def device(request, torch):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    return request.param


@pytest.fixture(params=[False, True], ids=["sent", "resident"])
def resident(request):
    return request.param


def compare(dataset, device, resident, batch_size=5, *, epochs=1, channels_last=False, **arguments):
    """Check a loader on the device against the plain route on the CPU, and give its plan."""
    torch = reference("torch")
    arguments = {"shuffle": True, "seed": 3, "output": "torch", "workers": 2, **arguments}
    loader = fl.Loader(
        dataset, batch_size, device=device, resident=resident, channels_last=channels_last, **arguments
    )
    plain = fl.Loader(dataset, batch_size, fuse=False, **arguments)
    for _ in range(epochs):
        for batch, expected in zip([loader.peek(), *loader], [plain.peek(), *plain], strict=True):
            assert list(batch) == list(expected)
            for name, values in batch.items():
                if isinstance(values, list):
                    assert values == expected[name]
                    continue
                assert values.device.type == device
                assert values.data_ptr() % 64 == 0
                order = torch.channels_last if channels_last and values.ndim == 4 else torch.contiguous_format
                assert values.is_contiguous(memory_format=order)
                tolerance = 1e-5 if values.dtype == torch.float32 else 0
                torch.testing.assert_close(values.cpu(), expected[name], rtol=tolerance, atol=tolerance)
    return loader.explain()


@pytest.mark.parametrize(
    "steps",
    [
        RECIPE,
        [*RECIPE, T.TypeCast("float16")],
        [*RECIPE, T.RandomErasing(0.9, value=(1, 2, 3)), T.TypeCast("bfloat16")],
        [*RECIPE, T.RandomErasing(0.7, value="random"), T.Cutout(3)],
        [
            T.RandomVerticalFlip(),
            T.Cutout(4, fill=9),
            T.ToTensor(),
            T.RandomErasing(),
            T.Normalize(MEAN, STD),
        ],
        [T.Rescale(1 / 255, -0.5), T.Cutout(2), T.Rescale(0.3, 0.1), T.HWC2CHW()],
        [T.PILToTensor(), T.ConvertImageDtype("float64")],
    ],
)
@pytest.mark.parametrize("channels_last", [False, True])
def test_recipes(device, resident, steps, channels_last):
    plan = compare(pictures(23).map(steps), device, resident, channels_last=channels_last, epochs=2)
    (travelling,) = (line for line in plan.splitlines() if f"device {device}: image" in line)
    assert "(uint8 " in travelling
    assert repr(steps[-1]) in plan.split("on the device: ")[1]
    assert ("fused" in plan) == (not resident and "Rescale" not in plan)


def test_random_pipelines(device, resident):
    chance = random.Random(0)

    def mode():
        return chance.choice(["constant", "edge", "reflect", "symmetric"])

    makers = [
        lambda: T.Pad([chance.randrange(12) for _ in range(4)], chance.randrange(256), mode()),
        lambda: T.RandomCrop(
            (chance.randint(1, 14), chance.randint(1, 14)), chance.randrange(3), True, 7, mode()
        ),
        lambda: T.CenterCrop((chance.randint(1, 14), chance.randint(1, 14))),
        lambda: T.Cutout(chance.randint(1, 6), chance.randrange(256)),
        lambda: T.Normalize(100, 50),
        lambda: T.TypeCast("float32"),
        T.RandomHorizontalFlip,
        T.RandomVerticalFlip,
        T.RandomErasing,
        T.ToTensor,
        T.PILToTensor,
    ]
    for _ in range(40):
        shape, layout = chance.choice(
            [((9, 7, 3), "HWC"), ((3, 5, 8), "CHW"), ((6, 5, 1), "HWC"), ((4, 7), "HWC")]
        )
        images = noise(7, *shape).astype(chance.choice([np.uint8, np.uint8, np.float32]))
        steps = [make() for make in chance.choices(makers, k=chance.randint(1, 5))]
        compare(fl.from_arrays({"image": images}, layout=layout).map(steps), device, resident, workers=0)


@pytest.mark.filterwarnings("ignore:Rank . gets a batch of no rows")
@pytest.mark.parametrize("last", ["keep", "drop", "pad"])
def test_ranks_and_short_steps(device, resident, last):
    dataset = augmented(101).map(T.RandomErasing()).with_columns(name=[f"#{row}" for row in range(101)])
    compare(dataset, device, resident, 1, last=last, rank=2, world_size=3)


def test_selections_samplers_and_views(device, resident):
    dataset = pictures(9).concat(pictures(14)).select(np.arange(22, 2, -1))
    for view in ("view1", "view2"):
        dataset = dataset.map(RECIPE, "image", view)
    plan = compare(
        dataset.map(T.OneHot(14), "label"), device, resident, shuffle=False, sampler=fl.samplers.Repeated()
    )
    assert plan.count("on the device: ") == 2


def test_a_state_counts_what_was_consumed_and_fits_any_loader(torch, device, resident):
    loader = fl.Loader(
        augmented(40), 4, shuffle=True, seed=0, output="torch", device=device, resident=resident
    )
    plain = fl.Loader(augmented(40), 4, shuffle=True, seed=0, output="torch")
    next(batches := iter(loader))
    assert (loader.state_dict()["position"], loader.stats()["samples"]) == (4, 4)
    plain.load_state_dict(loader.state_dict())
    copy = pickle.loads(pickle.dumps(loader))
    copy.load_state_dict(loader.state_dict())
    torch.testing.assert_close([list(batches), list(copy)], [list(plain)] * 2, check_device=False)


@pytest.mark.parametrize("steps", [[], RECIPE])
def test_the_caller_owns_each_batch(torch, device, resident, steps):
    dataset = pictures(20).map(steps) if steps else pictures(20)
    loader = fl.Loader(dataset, 4, seed=0, output="torch", device=device, resident=resident)
    expected = list(fl.Loader(dataset, 4, seed=0, output="torch"))
    for _ in range(2):
        loader.set_epoch(0)
        for batch, wanted in zip(loader, expected, strict=True):
            torch.testing.assert_close(batch, wanted, check_device=False)
            assert batch["image"].untyped_storage().nbytes() == batch["image"].nbytes
            batch["image"].zero_()


def test_an_error_comes_after_the_batches_before_it(device, resident):
    dataset, seen = augmented(40).map(lambda label: 1 // int(label - 21), "label"), []
    with pytest.raises(ZeroDivisionError):
        seen.extend(fl.Loader(dataset, 4, output="torch", device=device, resident=resident))
    assert len(seen) == 5


def test_steps_after_a_function_of_the_users_are_moved_too(device):
    dataset = pictures(12).map([lambda image: image[1:], *CONVERT, T.RandomErasing(1)])
    assert "on the device: ToTensor()" in compare(dataset, device, False)
    with pytest.warns(UserWarning, match="no rows"):
        compare(dataset.select([0]), device, False, rank=1, world_size=2)
    two_channels = pictures(4).map([lambda image: image[..., :2], *CONVERT])
    with pytest.raises(fl.DataError, match=r"Normalize.*sample 0.*mean has 3 values"):
        fl.Loader(two_channels, 4, output="torch", device=device).peek()


@pytest.mark.filterwarnings("ignore:Skipped")
def test_a_skipped_sample_shifts_no_draw(device):
    images = noise(12, 9, 7, 3) / np.float32(255)
    images[5] = 2
    dataset = fl.from_arrays({"image": images}).map(
        [T.ConvertImageDtype("uint8"), *CONVERT, T.RandomErasing(1)]
    )
    assert "on the device: ToTensor()" in compare(dataset, device, False, on_error="skip")


def test_what_must_stay_on_the_cpu(device):
    shared = augmented(12).map(lambda image: image.mean(), "image", "mean")
    assert "on the device" not in compare(shared, device, False)
    assert "on the device" not in compare(augmented(12).map(lambda image: -image), device, False)
    assert "on the device" not in compare(
        augmented(12), device, False, batch_ops=T.CutMix(num_classes=12), channels_last=True
    )
    assert (
        "on the device" not in fl.Loader(augmented(4), 2, output="torch", device=device, fuse=False).explain()
    )


def test_resident_images_are_computed_once(device):
    calls = []
    counted = fl.not_random(lambda image: calls.append(1) or image)
    dataset = pictures(300).map([counted, T.Resize((10, 8)), *RECIPE])
    assert "on the device: RandomCrop" in compare(dataset, device, True, 64)
    loader = fl.Loader(dataset, 50, output="torch", device=device, resident=True)
    list(loader)
    calls.clear()
    assert (len(list(loader)), calls) == (6, [])


@pytest.mark.parametrize("alike", [1, 256])
def test_resident_images_need_one_size(device, alike):
    dataset = fl.from_arrays({"image": [noise(3, 4, 3)] * alike + [noise(4, 4, 3)]})
    compare(dataset.map([T.CenterCrop(3), T.RandomHorizontalFlip()]), device, True, 64)
    with pytest.raises(fl.DataError, match=rf"sample {alike}.*T.Resize"):
        fl.Loader(dataset, 1, output="torch", device=device, resident=True).peek()


@pytest.mark.parametrize(
    ("dataset", "arguments", "words"),
    [
        (
            lambda: pictures(4).map([T.RandomResizedCrop(4), *CONVERT]),
            {},
            "one draw of each.*step 1, RandomResizedCrop",
        ),
        (lambda: pictures(4).map([lambda image: image, *RECIPE]), {}, "fl.not_random"),
        (lambda: augmented(4).concat(pictures(4).map(RECIPE[:1] + CONVERT)), {}, "one draw of"),
        (lambda: numbers(4), {}, "none of 'label'"),
        (lambda: augmented(4), {"on_error": "skip"}, "skip"),
        (lambda: augmented(4), {"batch_ops": T.MixUp(num_classes=4)}, "batch_ops run on the CPU"),
    ],
)
def test_what_cannot_be_resident_is_refused(torch, dataset, arguments, words):
    with pytest.raises(ValueError, match=words):
        fl.Loader(dataset(), 2, output="torch", device="cpu", resident=True, **arguments)


def test_no_step_mixes_devices_or_reads_a_value_back(torch, resident):
    """Tensors on the meta device have no values, so either would raise."""
    steps = [
        T.Pad(1, padding_mode="edge"),
        *RECIPE,
        T.RandomErasing(1, value="random"),
        T.Cutout(2),
        T.Normalize(0, 2),
    ]
    loader = fl.Loader(pictures(10).map(steps), 4, output="torch", device="meta", resident=resident)
    assert [(batch["image"].is_meta, len(batch["image"])) for batch in loader] == [
        (True, 4),
        (True, 4),
        (True, 2),
    ]


@pytest.fixture
def mps(torch):
    """A device whose memory is the CPU's, and which has no float64."""

    class OnMps(torch.Tensor):
        pass

    class Mps(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, _, arguments=(), keywords=None):
            keywords, device = keywords or {}, torch.device("mps")
            if (
                function is torch.Tensor.to
                and isinstance(arguments[1], torch.device)
                and arguments[1] == device
            ):
                result = arguments[0].clone().as_subclass(OnMps)
            elif keywords.get("device") == device:
                result = function(*arguments, **keywords | {"device": "cpu"}).as_subclass(OnMps)
            else:
                result = function(*arguments, **keywords)
            assert not (isinstance(result, OnMps) and result.dtype == torch.float64)
            return result

    with Mps():
        yield OnMps


def test_noise_needs_no_float64_on_mps(torch, mps, resident):
    dataset = augmented(8).map(T.RandomErasing(1.0, value="random"))
    images = fl.Loader(dataset, 8, seed=0, output="torch", device="mps", resident=resident).peek()["image"]
    assert isinstance(images, mps)
    expected = fl.Loader(dataset, 8, seed=0).peek()["image"]
    np.testing.assert_allclose(images.numpy(), expected, rtol=1e-5, atol=1e-5)


def test_a_float64_column_is_refused_on_mps_with_the_remedy(mps, resident):
    dataset = augmented(4).with_columns(weight=np.arange(4) / 4)
    arguments = {"output": "torch", "device": "mps", "resident": resident}
    for wide, name in (dataset, "weight"), (augmented(4).map(T.TypeCast("float64")), "image"):
        with pytest.raises(ValueError, match=f"{name!r} would be float64.*TypeCast"):
            fl.Loader(wide, 4, **arguments)
    cast = dataset.map(T.TypeCast("float32"), "weight")
    assert fl.Loader(cast, 4, **arguments).peek()["weight"].tolist() == [0, 0.25, 0.5, 0.75]
