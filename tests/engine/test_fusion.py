"""What the planner fuses, and that fusing changes no value."""

import random

import numpy as np
import pytest
from support import MEAN, STD, assert_same, joined, noise
from support.jpegs import SAMPLINGS, encoded, scene
from support.shards import picture, write_table, write_tar

import feedline as fl
from feedline import transforms as T
from feedline.batch import lazy
from feedline.batch.lazy import ImageViews
from feedline.engine import chunking
from feedline.engine.fused import FusedStage
from feedline.io import decoder

IMAGES = fl.from_arrays({"image": noise(9, 19, 23, 3), "label": np.arange(9)})
FILES = [
    *(
        encoded(scene(90 + 7 * row, 171 - 9 * row, seed=row), SAMPLINGS[row % 5], orientation=row % 8 + 1)
        for row in range(10)
    ),
    encoded(scene(75, 61), progressive=True),
    picture(0, size=(45, 58)),
]
ENCODED = fl.from_arrays({"image": FILES})

CROP, FLIP, PAD = T.RandomCrop(8), T.RandomHorizontalFlip(), T.Pad(2)
TENSOR, NORMALIZE = T.ToTensor(), T.Normalize(MEAN, STD)
DECODE, RESIZE, RESIZED_CROP = T.Decode(), T.Resize(24), T.RandomResizedCrop((21, 17))
CUTOUT, NOISE = T.Cutout(5), T.RandomErasing(0.8, value="random")


def stages(loader):
    lines = (line.strip() for line in loader.explain().splitlines())
    return [line for line in lines if line.startswith(("fused:", "batched:", "python:"))]


def fused(*steps):
    return "fused", steps


def batched(step):
    return "batched", (step,)


def epoch(dataset, batch_size=5, **options):
    return joined(fl.Loader(dataset, batch_size, **{"seed": 1, "shuffle": True, "workers": 0} | options))


def assert_fusion_changes_nothing(dataset, batch_size=5):
    got, expected = epoch(dataset, batch_size)["image"], epoch(dataset, batch_size, fuse=False)["image"]
    if expected.dtype == np.float32:
        np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-5, strict=True)
    else:
        assert_same(got, expected)


PLANS = {
    "CIFAR": (IMAGES, [fused(T.RandomCrop(19, 4), FLIP, TENSOR, NORMALIZE, NOISE, CUTOUT)]),
    "training": (ENCODED, [fused(DECODE, RESIZED_CROP, FLIP, TENSOR, NORMALIZE, NOISE)]),
    "evaluation": (ENCODED, [fused(DECODE, RESIZE, T.CenterCrop(20), TENSOR, NORMALIZE)]),
    "half precision": (IMAGES, [fused(TENSOR, NORMALIZE, T.TypeCast("float16"))]),
    "moves commute with conversions": (IMAGES, [fused(TENSOR, CROP, NORMALIZE, FLIP)]),
    "two borders": (IMAGES, [fused(PAD, FLIP, T.Pad(3, 9, "edge"), CROP)]),
    "two resizes": (IMAGES, [fused(CROP, RESIZE, RESIZED_CROP, PAD)]),
    "a border is resized too": (IMAGES, [fused(PAD, RESIZE)]),
    "letterbox": (ENCODED, [fused(DECODE, T.RandomRotate90(), T.Letterbox(30), T.PadTo(multiple=8), TENSOR)]),
    "a warp among colours": (IMAGES, [fused(T.RandomInvert(), T.RandomRotation(20), T.RandomPerspective())]),
    "a box moves with the image": (IMAGES, [fused(CUTOUT), fused(FLIP)]),
    "a float border": (IMAGES, [fused(TENSOR), fused(PAD)]),
    "a float resize": (IMAGES, [fused(TENSOR, RESIZE)]),
    "floats first": (ENCODED, [fused(DECODE, TENSOR, RESIZED_CROP), fused(FLIP, NORMALIZE)]),
    "noise is converted too": (IMAGES, [fused(TENSOR, NOISE), fused(NORMALIZE)]),
    "colour": (IMAGES, [fused(CROP), fused(T.ColorJitter(0.4), T.RandomInvert()), fused(TENSOR)]),
}


@pytest.mark.parametrize(("dataset", "plan"), PLANS.values(), ids=PLANS)
def test_the_plan(dataset, plan):
    steps = [step for _, group in plan for step in group]
    dataset = dataset.map(steps)
    loader = fl.Loader(dataset, 4, workers=0)
    assert stages(loader) == [f"{kind}: {' > '.join(map(repr, group))}" for kind, group in plan]
    assert stages(fl.Loader(dataset, 4, fuse=False)) == [f"batched: {step!r}" for step in steps]
    # A fused stage that gave up would time its steps one by one.
    list(loader)
    assert {*" + ".join(loader.stats()["stages"]).split(" + ")} - {"read", "stack"} == set(stages(loader))
    assert_fusion_changes_nothing(dataset)


GREY, JITTER = T.RandomGrayscale(0.5), T.ColorJitter(0.4, 0.4, 0.4, 0.1)


@pytest.mark.parametrize(
    "container",
    [
        T.RandomApply([JITTER, T.GaussianBlur(3)], 0.6),
        T.RandomChoice([JITTER, T.Compose([T.RandomRotation(20), T.RandomApply([T.RandomInvert()])])]),
    ],
    ids=["apply", "nested choice"],
)
@pytest.mark.parametrize("dataset", [IMAGES, ENCODED.map(DECODE)], ids=["one size", "many sizes"])
def test_colour_steps_in_containers_join_their_neighbours(dataset, container):
    dataset = dataset.map([container, GREY, T.CenterCrop(16)])
    assert f"fused: {container!r} > {GREY!r}" in stages(fl.Loader(dataset, 4))
    assert_fusion_changes_nothing(dataset)


def test_views_decode_only_what_they_show_and_seek_from_the_second_epoch():
    views = T.Views([[RESIZED_CROP, FLIP], [T.RandomCrop(30), GREY], [T.Resize((9, 14))]])
    dataset = ENCODED.map([DECODE, views], output_columns=["a", "b", "c"]).keep(["a", "b", "c"])
    loader, plain = (fl.Loader(dataset, 5, shuffle=True, seed=1, fuse=fuse) for fuse in (True, False))
    assert "of only what the views show" in loader.explain()
    for _ in range(2):
        assert_same(joined(loader), joined(plain))
    assert loader.stats()["counts"]["sought"] == 10


@pytest.mark.parametrize(
    "between",
    [
        lambda dataset: dataset,
        lambda dataset: dataset.select([4, 1, 1]),
        lambda dataset: dataset.split([0.5, 0.5])[1],
        lambda dataset: dataset.concat(dataset.select([0])),
        lambda dataset: dataset.with_columns(fold=np.arange(9)),
        lambda dataset: dataset.map(T.OneHotOp(9), "label").keep("image"),
    ],
    ids=["nothing", "select", "split", "concat", "with_columns", "keep"],
)
def test_steps_fuse_across_calls(between):
    dataset = between(IMAGES.map(T.Compose([CROP, FLIP]))).map(TENSOR)
    assert stages(fl.Loader(dataset, 4)) == [f"fused: {CROP!r} > {FLIP!r} > {TENSOR!r}"]
    assert_fusion_changes_nothing(dataset)


def test_a_column_that_is_also_kept_ends_a_pass():
    dataset = IMAGES.map(CROP).map(T.PILToTensor(), output_columns="planar")
    assert stages(fl.Loader(dataset, 4)) == [f"fused: {CROP!r}", "fused: PILToTensor()"]
    batch = epoch(dataset)
    assert_same(batch["planar"], batch["image"].transpose(0, 3, 1, 2))
    assert len(stages(fl.Loader(dataset, 4, as_tuple=("planar",)))) == 1


def test_a_function_sees_the_very_floats_of_the_plain_route():
    dataset = IMAGES.map([TENSOR, NORMALIZE, np.ndarray.tobytes])
    assert stages(fl.Loader(dataset, 4)) == [f"fused: {TENSOR!r} > {NORMALIZE!r}", "python: tobytes"]
    assert_same(epoch(dataset), epoch(dataset, fuse=False))


def test_a_subclass_is_not_taken_for_its_parent():
    class Black(T.Pad):
        def apply(self, batch, drawn, spec):
            return super().apply(batch, drawn, spec) * 0

    assert not epoch(IMAGES.map([FLIP, Black(1), TENSOR]))["image"].any()


def random_steps(rng, channels):
    """Steps that take any image of any size, and end at one size."""

    def size():
        return rng.randint(1, 40), rng.randint(1, 40)

    def colour():
        return [rng.randrange(128) for _ in range(channels)]

    def border():
        mode = rng.choice(["constant", "edge", "reflect", "symmetric"])
        return {"padding": [rng.randrange(9) for _ in range(4)], "fill": colour(), "padding_mode": mode}

    def interpolation():
        return rng.choice(["nearest", "bilinear", "bicubic", "lanczos"])

    fixing = [
        lambda: T.RandomCrop(size(), pad_if_needed=True, **border()),
        lambda: T.CenterCrop(size()),
        lambda: T.Letterbox(size(), colour(), rng.choice(["center", "top_left"])),
        lambda: T.Resize(size(), interpolation()),
        lambda: T.RandomResizedCrop(size(), interpolation=interpolation()),
    ]
    others = [
        lambda: T.Pad(**border()),
        lambda: T.Resize(rng.randint(9, 40), interpolation(), max_size=50),
        lambda: T.Cutout(size(), colour()),
        lambda: T.RandomErasing(0.7, value=colour()),
        lambda: T.RandomApply([FLIP, T.Cutout(3)]),
        T.RandomHorizontalFlip,
        lambda: T.PadTo(size(), rng.randint(1, 5), colour()),
        T.RandomRotate90,
        T.RandomVerticalFlip,
        T.PILToTensor,
    ]
    normalize = T.Normalize((MEAN * 2)[:channels], (STD * 2)[:channels])
    conversions = rng.choice(
        [
            [],
            [TENSOR, normalize],
            [TENSOR, normalize, NOISE],
            [T.Rescale(1 / 127.5, -1), T.TypeCast("float16")],
            [TENSOR, T.ConvertImageDtype("uint8")],
            [T.ConvertImageDtype("float64"), normalize],
        ]
    )
    steps = [rng.choice(fixing + others)() for _ in range(rng.randrange(5))] + [rng.choice(fixing)()]
    steps += rng.sample([FLIP, CUTOUT, T.RandomVerticalFlip(), T.Pad(**border())], rng.randrange(3))
    place = len(steps) if T.ConvertImageDtype("uint8") in conversions else rng.randint(0, len(steps))
    place = rng.choice([place, len(steps)])
    return steps[:place] + conversions + steps[place:]


SOURCES = {
    "interleaved": (IMAGES, 3),
    "planar": (fl.from_arrays({"image": noise(9, 3, 70, 13)}, layout="CHW"), 3),
    "strided": (fl.from_arrays({"image": noise(9, 40, 70, 4)[::-1, ::-2, 3::2, 2::-1]}), 3),
    "two axes": (fl.from_arrays({"image": noise(9, 19, 67)}), 1),
    "two channels": (fl.from_arrays({"image": noise(9, 5, 1, 2)}), 2),
    "ragged": (fl.from_arrays({"image": [noise(1 + 8 * row, 70 - 8 * row, 3) for row in range(9)]}), 3),
    "files": (ENCODED.map(DECODE), 3),
    "grey files": (ENCODED.map(T.Decode("L", reduce=20)), 1),
}


@pytest.mark.parametrize("source", SOURCES)
def test_random_pipelines(source):
    dataset, channels = SOURCES[source]
    rng = random.Random(source)
    for _ in range(60):
        steps = random_steps(rng, channels)
        try:
            assert_fusion_changes_nothing(dataset.map(steps), rng.choice([2, 5, 12]))
        except Exception as error:
            error.add_note(repr(steps))
            raise


def in_folder(folder):
    (folder / "things").mkdir()
    for row, content in enumerate(FILES):
        (folder / "things" / f"{row:02}.jpg").write_bytes(content)
    return fl.image_folder(folder, classes=["things"])


def in_mindrecord(folder):
    fl.write_mindrecord(ENCODED, folder / "photos.mindrecord")
    return fl.mindrecord(folder / "photos.mindrecord")


def in_tar(folder):
    return fl.open(write_tar(folder / "0.tar", [(f"{row:02}.jpg", each) for row, each in enumerate(FILES)]))


def in_parquet(folder):
    return fl.parquet(write_table(folder / "0.parquet", {"image": FILES}, row_group_size=5))


@pytest.mark.parametrize("stored", [in_folder, in_mindrecord, in_tar, in_parquet])
@pytest.mark.parametrize("crop", [RESIZED_CROP, T.RandomCrop((30, 41))], ids=repr)
def test_the_seek_index_changes_no_byte(tmp_path, stored, crop):
    steps = [DECODE, crop, FLIP, TENSOR, NORMALIZE]
    dataset = stored(tmp_path).map(steps).keep("image")
    loaders = [
        fl.Loader(dataset, 5, shuffle=True, seed=3, workers=2, seek_index=index)
        for index in (False, True, tmp_path / "index")
    ]
    from_memory = fl.Loader(ENCODED.map(steps), 5, shuffle=True, seed=3, workers=0, seek_index=False)
    for _ in range(3):
        expected = joined(from_memory)
        for loader in loaders:
            assert_same(joined(loader), expected)
    assert ["seek index" in loader.explain() for loader in loaders] == [False, True, True]
    assert [loader.stats()["counts"].get("sought", 0) >= 20 for loader in loaders] == [False, True, True]


def test_no_index_is_kept_without_a_random_crop():
    assert "seek index" not in fl.Loader(ENCODED.map([DECODE, RESIZE, T.CenterCrop(20)]), 4).explain()


@pytest.mark.parametrize(
    "steps", [[RESIZED_CROP, TENSOR, NOISE], [RESIZE, CUTOUT, T.CenterCrop(30)]], ids=len
)
def test_a_batch_too_large_to_hold_is_made_in_pieces(tmp_path, monkeypatch, steps):
    dataset = in_folder(tmp_path).map(steps)
    expected = epoch(dataset, 12)
    monkeypatch.setattr(decoder, "MAX_PIXELS_PER_RUN", 9000)
    monkeypatch.setattr(lazy, "GROUP_BYTES", 20_000)
    assert_same(epoch(dataset, 12), expected)
    (tmp_path / "things" / "09.jpg").write_bytes(FILES[9][:-500])
    with pytest.raises(fl.DataError, match=r"sample 9 \(.*09\.jpg"):
        epoch(dataset, 12, shuffle=False)


@pytest.mark.parametrize(
    "first",
    [T.RandomRotation(30), T.ColorJitter(0.4), T.RandomApply([FLIP]), T.Lambda(np.flipud)],
    ids=lambda step: type(step).__name__,
)
def test_steps_before_the_resize_hold_a_few_photos_at_a_time(tmp_path, monkeypatch, first):
    held = []

    class Counting(T.Transform):
        def apply(self, batch, drawn, spec):
            held.append(len(batch))
            return batch

    (tmp_path / "a.jpg").write_bytes(FILES[0])
    dataset = fl.image_files([tmp_path / "a.jpg"] * 12).map([first, Counting(), RESIZED_CROP])
    expected = epoch(dataset, 12)
    assert held == [12]
    held.clear()
    monkeypatch.setattr(chunking, "MAX_CHUNK_PIXELS", 2 * 90 * 171)
    assert_same(epoch(dataset, 12), expected)
    assert held == [2] * 6


@pytest.mark.parametrize("widths", [[50] * 12, range(50, 62)], ids=["alike", "ragged"])
@pytest.mark.parametrize(
    ("steps", "is_whole"),
    [([RESIZED_CROP], True), ([T.Mosaic(32)], True), ([T.RandomRotation(30), RESIZED_CROP], False)],
    ids=["viewed", "mosaic", "held"],
)
def test_cached_photos_are_made_in_pieces_only_if_a_step_holds_them(monkeypatch, steps, is_whole, widths):
    files = fl.from_arrays(
        {"image": [encoded(scene(40, width, seed)) for seed, width in enumerate(widths)]}
    ).map(DECODE)
    expected = epoch(files.map(steps), 12)
    monkeypatch.setattr(chunking, "MAX_CHUNK_PIXELS", 2 * 40 * 62)
    # Some rows are stored, and the rest absent.
    epoch((cached := files.cache()).select([0, 1, 2, 3, 4, 9]).map(RESIZED_CROP))
    assert_same(epoch(cached.map(steps), 12), expected)
    made, run = [], FusedStage.run
    monkeypatch.setattr(FusedStage, "run", lambda *given: made.append(len(given[2])) or run(*given))
    assert_same(epoch(cached.map(steps), 12), expected)
    assert len(made) == 1 if is_whole else made == [2] * 6


def test_a_mosaic_in_pieces_keeps_its_tiles_as_views(tmp_path, monkeypatch):
    dataset = in_folder(tmp_path).map(T.Mosaic(32))
    expected = epoch(dataset, 12)
    monkeypatch.setattr(lazy, "GROUP_BYTES", 20_000)
    monkeypatch.setattr(chunking, "MAX_CHUNK_PIXELS", 9000)
    monkeypatch.delattr(lazy.RaggedImages, "load")
    assert_same(epoch(dataset, 12), expected)


@pytest.mark.parametrize(
    "steps",
    [
        [T.RandomCrop(32, pad_if_needed=True)],
        [T.Resize(300), T.RandomCrop(32, 40, padding_mode="reflect")],
        [T.Pad(9), T.Resize(700), T.RandomRotate90(), T.Pad(5, padding_mode="edge"), T.Resize(500), CROP],
        [T.Letterbox(640), T.CenterCrop(32)],
    ],
    ids=len,
)
def test_a_chain_decodes_and_resamples_only_what_it_keeps(monkeypatch, steps):
    made, rebased = [], ImageViews.rebase

    def noting(views, pixels, windows):
        made.extend(windows[:, 2:].ravel().tolist())
        return rebased(views, pixels, windows)

    monkeypatch.setattr(ImageViews, "rebase", noting)
    assert_fusion_changes_nothing(
        fl.from_arrays({"image": [encoded(scene(500, 600))] * 9}).map([DECODE, *steps])
    )
    assert 0 < max(made) < 80


@pytest.mark.parametrize("size", [32, 31])  # whose samples are whole cache lines, and are not
@pytest.mark.parametrize("first", [FLIP, T.RandAugment()], ids=["alone", "chained"])
def test_erasing_in_a_batch_that_is_too_large_to_cache(size, first):
    images = fl.from_arrays({"image": noise(400, size, size, 3)})
    assert_fusion_changes_nothing(
        images.map([first, TENSOR, NORMALIZE, T.RandomErasing(0.7)]), batch_size=400
    )


def test_steps_under_by_epoch_fuse_with_those_round_them():
    schedule = T.ByEpoch({0: T.RandomResizedCrop(8), 1: T.CenterCrop(8)})
    dataset = fl.from_arrays({"image": FILES}).map([T.Decode(), schedule, T.PILToTensor()])
    fused, unfused = (fl.Loader(dataset, 3, seed=0, fuse=fuse) for fuse in (True, False))
    assert "fused: Decode() > CenterCrop(size=8) > PILToTensor()" in fused.explain()
    for _ in range(2):
        assert_same([*fused], [*unfused])


MOVES = [
    FLIP,
    T.RandomVerticalFlip(),
    T.RandomRotate90(),
    T.RandomCrop((9, 11), pad_if_needed=True, fill=1),
    T.RandomCrop(8, 3, padding_mode="reflect"),
    T.Pad((1, 2, 3, 4), padding_mode="edge"),
    T.Pad(2, padding_mode="symmetric"),
    T.PILToTensor(),
]
FLOAT_STEPS = [T.RandomResizedCrop((13, 10)), T.Resize(12, "bicubic"), T.Normalize(0.4, 0.2)]


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "float16", "float32", "int64"])
@pytest.mark.parametrize("seed", range(12))
def test_other_dtypes_fuse_with_the_same_bytes(dtype, seed):
    random = np.random.default_rng(seed)
    channels, choices = (1, 3, 5, None)[seed % 4], MOVES + FLOAT_STEPS * 2 * (dtype == "float32")
    sizes = [(17, 19)] * 5 if seed % 3 else random.integers(10, 30, (5, 2))
    images = [(100 * random.random((*size, channels or 1))).astype(dtype) for size in sizes]
    layout = channels and ("CHW" if seed > 5 else "HWC")
    images = [
        {"CHW": image.transpose(2, 0, 1), "HWC": image, None: image[..., 0]}[layout] for image in images
    ]
    steps = [choices[number] for number in random.integers(len(choices), size=4)]
    dataset = fl.from_arrays({"image": images}, layout=layout).map(steps)
    fused_loader, unfused_loader = (
        fl.Loader(dataset, 5, seed=0, workers=0, collate={"image": "list"}, fuse=fuse)
        for fuse in (True, False)
    )
    assert_same(next(iter(fused_loader))["image"], next(iter(unfused_loader))["image"])
    assert not [stage for stage in fused_loader.stats()["stages"] if stage.startswith("batched")]


def test_a_step_that_one_branch_of_by_epoch_cannot_take_fails_only_in_its_epochs():
    schedule = T.ByEpoch({0: T.Resize((12, 12)), 1: T.Resize((4, 4))})
    loader = fl.Loader(fl.from_arrays({"image": noise(3, 9, 9, 3)}).map([schedule, T.RandomCrop(8)]), 3)
    assert [batch["image"].shape for batch in loader] == [(3, 8, 8, 3)]
    with pytest.raises(fl.DataError, match="RandomCrop"):
        next(iter(loader))
