"""Targets follow their image. The images are painted with their own masks, so any slip between them shows."""

import io
import pickle
import random

import numpy as np
import pytest
from PIL import Image
from support import MEAN, STD, assert_same, joined, noise, reference
from support.jpegs import encoded, scene

import feedline as fl
from feedline import transforms as T
from feedline.targets import Aligned, Mask, Matrix, to_original

FLIP, CROP, REDUCE = T.RandomHorizontalFlip(), T.RandomCrop(16), T.Decode(reduce=16)
SIZES = [(31 + 7 * row, 90 - 5 * row) for row in range(9)]
MASKS = [noise(*size, seed=row) % 200 for row, size in enumerate(SIZES)]


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def untied(stored=np.asarray):
    columns = {"image": [np.dstack([mask] * 3) for mask in MASKS], "mask": MASKS}
    return fl.from_arrays({name: [*map(stored, rows)] for name, rows in columns.items()})


def painted(stored=np.asarray, fill=255):
    return untied(stored).with_targets(mask=Mask(fill))


def epoch(dataset, batch_size=4, **options):
    return joined(fl.Loader(dataset, batch_size, **{"seed": 1, "shuffle": True, "workers": 0} | options))


def random_geometry(rng):
    """Steps that keep every value, and fill with 255."""

    def size():
        return rng.randint(5, 60), rng.randint(5, 60)

    mode = rng.choice(["constant", "edge", "reflect", "symmetric"])
    makers = [
        lambda: T.Pad([rng.randrange(9) for _ in range(4)], 255, mode),
        lambda: T.PadTo(size(), 4, 255),
        lambda: T.RandomCrop(size(), 2, True, 255, mode),
        lambda: T.Resize(rng.randint(9, 60), "nearest"),
        lambda: T.RandomResizedCrop(size(), interpolation="nearest"),
        lambda: T.RandomResize(9, 60, "nearest"),
        lambda: T.RandomShortestSize([20, 33], 50, "nearest"),
        lambda: T.ScaleJitter(size(), (0.5, 2), "nearest"),
        lambda: T.RandomZoomOut(255, (1, 2)),
        lambda: T.RandomRotation(60, fill=255, expand=rng.random() < 0.5),
        lambda: T.RandomAffine(20, (0.2, 0.2), (0.7, 1.3), 10, fill=255),
        lambda: T.RandomPerspective(interpolation="nearest", fill=255),
        T.RandomHorizontalFlip,
        T.RandomVerticalFlip,
        T.RandomRotate90,
    ]
    steps = [rng.choice(makers)() for _ in range(rng.randint(1, 4))]
    holders = T.Compose, T.RandomApply, T.RandomChoice, T.RandomOrder, lambda steps: T.ByEpoch({0: steps})
    return [
        rng.choice(makers)(),
        rng.choice(holders)(steps),
        T.RandomCrop(size(), pad_if_needed=True, fill=255),
    ]


@pytest.mark.parametrize("stored", [np.asarray, png], ids=["arrays", "files"])
def test_a_mask_and_an_aligned_image_stay_on_the_image_through_random_pipelines(stored):
    rng = random.Random(1)
    source = painted(stored).with_columns(twin=[stored(np.dstack([mask] * 3)) for mask in MASKS])
    source = source.with_targets(twin=Aligned(fill=255), matrix=Matrix()).map(T.Decode())
    for _ in range(30):
        first, *rest = steps = random_geometry(rng)
        dataset = source.map(first).map(rest)
        batch = epoch(dataset, rng.choice([1, 4, 9]))
        assert (batch["mask"] == batch["image"][..., 0]).all(), steps
        assert_same(batch["twin"], batch["image"])
        assert_same(epoch(dataset, fuse=False), batch)
        assert_same(epoch(source.keep("image").map(steps))["image"], batch["image"])
        assert_same(epoch(dataset.keep("mask"))["mask"], batch["mask"])


def test_a_matrix_leads_from_each_pixel_to_its_source():
    rng = random.Random(2)
    ys, xs = np.mgrid[:200, :240].astype(np.uint8)
    source = fl.from_arrays({"image": np.stack([np.dstack([xs, ys, ys * 0])] * 4)}).with_targets(to=Matrix())
    steps = [
        T.RandomRotate90(),
        T.RandomResize(250, 400, "nearest"),
        T.RandomApply([T.RandomVerticalFlip(), T.RandomPerspective(0.2, 1, "nearest", 255)]),
        T.RandomZoomOut(255, (1, 1.5)),
        T.RandomRotation(40, fill=255),
        FLIP,
    ]
    for _ in range(6):
        dataset = source.map(T.Pad(3, 255)).cache().map(rng.sample(steps, 4)).map(T.RandomCrop(150))
        for image, matrix in zip(*epoch(dataset).values(), strict=True):
            y, x = np.nonzero(image[..., 2] == 0)
            centres = to_original(np.c_[x, y, x, y] + 0.5, matrix)[:, :2]
            assert np.abs(centres - 0.5 - image[y, x, :2]).max(initial=0) < 2


def test_a_matrix_undoes_a_letterbox_and_a_reduced_decode():
    source = fl.from_arrays({"image": [encoded(scene(240, 400))]}).with_targets(matrix=Matrix())
    matrix = source.map([T.Decode(reduce=50), T.Letterbox(50)])[0]["matrix"]
    np.testing.assert_allclose(to_original([[0, 10, 50, 40]], matrix), [[0, 0, 400, 240]], atol=1e-4)


def test_a_mask_moves_as_torchvisions_does():
    v2, tv_tensors = reference("torchvision.transforms.v2"), reference("torchvision.tv_tensors")
    mask = v2.functional.resize_image(
        tv_tensors.Mask(MASKS[0][None]), [47, 23], v2.InterpolationMode.NEAREST_EXACT
    )
    expected = v2.Pad(3, fill={tv_tensors.Mask: 7})(tv_tensors.Mask(mask))[0].numpy()
    assert_same(painted().map([T.Resize((47, 23)), T.Pad(3, {tv_tensors.Mask: 7})])[0]["mask"], expected)


def test_the_warps_of_a_policy_are_followed_and_its_colours_are_not():
    stripes = np.stack([(np.indices((40, 50)).sum(axis=0) // 5 % 2).astype(np.uint8)] * 60)
    source = fl.from_arrays({"image": np.stack([stripes * 60 + 100] * 3, axis=3), "mask": stripes})
    batch = epoch(source.with_targets(mask=Mask(255)).map(T.RandAugment(1)))
    moved = (batch["mask"] != stripes).any(axis=(1, 2))
    assert 10 < moved.sum() < 40
    assert_same(
        batch["image"][moved, ..., 0], np.array([100, 160, *[0] * 254], np.uint8)[batch["mask"][moved]]
    )


@pytest.mark.parametrize("stored", [np.asarray, png], ids=["arrays", "files"])
def test_a_larger_aligned_image_stays_a_whole_multiple(stored):
    small = [noise(*size, 3) for size in SIZES]
    large = [image.repeat(3, 0).repeat(3, 1) for image in small]
    pairs = fl.from_arrays({"image": [*map(stored, small)], "large": [*map(stored, large)]})
    steps = [T.Decode(), T.Pad(2), T.RandomRotate90(), CROP, FLIP, T.RandomAffine(0, (0.3, 0.3))]
    batch = epoch(pairs.with_targets(large=Aligned()).map(steps))
    assert_same(batch["large"], batch["image"].repeat(3, 1).repeat(3, 2))


def test_a_crop_draws_again_until_no_class_has_too_much():
    masks = np.zeros((200, 20, 60), np.uint8)
    masks[..., 30:], masks[:, :4] = 1, 255
    source = fl.from_arrays({"image": masks[..., None].repeat(3, 3), "mask": masks}).with_targets(
        mask=Mask(255)
    )
    steps = [FLIP, T.RandomApply([T.RandomCrop(20, 1, fill=255, max_class_share=0.75)], 1), FLIP]
    dataset = source.with_targets(matrix=Matrix()).map(steps).map(T.PILToTensor())
    batch = epoch(dataset, 32)
    assert_same(batch["image"][:, 0], batch["mask"])
    counts = np.array([np.bincount(mask[mask < 255], minlength=2) for mask in batch["mask"]])
    assert 0.85 < (counts.max(axis=1) <= 0.75 * counts.sum(axis=1)).mean() < 1  # one draw: about a quarter
    assert_same(epoch(dataset.keep("image"), 7)["image"], batch["image"])
    assert_same(epoch(dataset, 9, fuse=False), batch)


def test_steps_change_with_the_epoch():
    dataset = painted().map([T.CenterCrop(20), T.ByEpoch({1: T.Pad(1), 3: [], 4: [T.Pad(2), FLIP]})])
    loader = fl.Loader(dataset, 9)
    assert [next(iter(loader))["mask"].shape[1] for _ in range(6)] == [20, 22, 22, 20, 24, 24]


@pytest.mark.parametrize(
    "change",
    [
        lambda dataset: dataset.select([3, 1, 1]),
        lambda dataset: dataset.split([0.5, 0.5])[1],
        lambda dataset: dataset.concat(dataset.select([0])),
        lambda dataset: dataset.cache(),
        lambda dataset: dataset.with_columns(fold=np.arange(9)),
        lambda dataset: dataset.with_columns(mask=MASKS),
        lambda dataset: dataset.map(T.TypeCast("int64"), "mask"),
        lambda dataset: dataset.map(np.copy, "mask"),
        lambda dataset: dataset.map(fl.keeps_geometry(np.copy)),
        lambda dataset: dataset.map(lambda image, mask: (image[::-1, 1:], mask[::-1, 1:]), ["image", "mask"]),
        lambda dataset: dataset.map(FLIP).with_targets(mask=Mask(7)),
        lambda dataset: pickle.loads(pickle.dumps(dataset)),
    ],
)
def test_a_target_survives(change):
    batch = epoch(change(painted(png).map(T.Decode())).map([FLIP, CROP]))
    assert (batch["mask"] == batch["image"][..., 0]).all()


@pytest.mark.parametrize(
    "options", [{"executor": "processes"}, {"device": "cpu"}, {"device": "cpu", "resident": True}]
)
def test_every_route_gives_the_same_pair(options):
    reference("torch")
    dataset = painted().map(
        [T.Resize((20, 24)), T.RandomCrop(18, 2), FLIP, T.ToTensor(), T.Normalize(MEAN, STD)]
    )
    dataset = dataset.map(T.TypeCast("int64"), "mask")
    got, expected = epoch(dataset, output="torch", workers=1, **options), epoch(dataset)
    assert_same(got["mask"], expected["mask"])
    np.testing.assert_allclose(got["image"], expected["image"], atol=1e-5)


def test_the_image_keeps_its_one_pass_and_a_dropped_mask_is_never_read():
    dataset = painted(png).map([T.Decode(), T.RandomResize(20, 40)]).map([CROP, T.ToTensor()])
    assert "fused: Decode() > RandomResize(min_size=20, max_size=40) > RandomCrop(size=16) > ToTensor()" in (
        fl.Loader(dataset, 4).explain()
    )
    assert "mask" not in fl.Loader(dataset.keep("image"), 4).explain()


class Mirror(T.Transform):
    def apply(self, batch, drawn, spec):
        return batch[:, :, ::-1]


@pytest.mark.parametrize(
    ("use", "remedy"),
    [
        (lambda ds: ds.map(np.fliplr), "fl.keeps_geometry"),
        (lambda ds: ds.map(T.RandomApply([Mirror()])), "fl.keeps_geometry"),
        (lambda ds: ds.map(fl.keeps_geometry(FLIP)), "leave keeps_geometry out"),
        (lambda ds: ds.map(fl.keeps_geometry(lambda image: image[1:]))[0], "must keep the size"),
        (lambda ds: ds.map(lambda mask: mask[1:], "mask")[0], "must keep the size"),
        (lambda ds: ds.map(lambda image, mask: (image, mask.T), ["image", "mask"])[0], "its mask is 90x31"),
        (lambda ds: ds.map(T.AugMix()), "cannot follow"),
        (lambda ds: ds.map(T.Slice(slice(3))), "cannot follow"),
        (lambda ds: ds.map(T.FiveCrop(8), "image", [*"abcde"]), "drop the targets with keep"),
        (lambda ds: ds.map(T.Views([CROP, CROP]), "image", ["image", "b"]), "cannot follow"),
        (lambda ds: ds.map(CROP, "image", "crop"), "drop the targets with keep"),
        (lambda ds: ds.map(FLIP, "mask"), "moves only with its image"),
        (lambda ds: ds.map(T.Resize(9), ["image", "mask"]), "moves only with its image"),
        (lambda ds: ds.keep("image").map(T.RandomCrop(9, max_class_share=0.5)), "needs a mask"),
        (lambda ds: ds.keep("image").map(FLIP).with_targets(m=Matrix()), "Call with_targets before map"),
        (lambda ds: untied().map(FLIP).concat(untied()).with_targets(mask=Mask()), "before map"),
        (lambda ds: untied().map(T.Resize(9)).cache().with_targets(m=Matrix()), "before map"),
        (lambda ds: untied().map(np.fliplr).with_targets(mask=Mask()), "before map.*keeps_geometry"),
        (lambda ds: untied().map(FLIP).map(FLIP, "mask").with_targets(mask=Mask()), "before map"),
        (lambda ds: untied(png).map([REDUCE, T.ToTensor()]).with_targets(m=Matrix()), "before map"),
        (lambda ds: painted(png).cache().map(REDUCE), "first step"),
        (lambda ds: painted(png).map(T.ByEpoch({0: REDUCE, 5: T.Decode()})), "first step"),
        (lambda ds: untied(png).with_targets(mask=Aligned()).map(REDUCE, "mask"), "only with its image"),
        (lambda ds: ds.map(FLIP).with_columns(image=MASKS), "with_columns before map"),
        (lambda ds: ds.with_columns(other=MASKS).map(FLIP, "other", "image"), "from 'image' to 'image'"),
        (lambda ds: ds.map(T.ToTensor(), ["image", "mask"]), "classes in 'mask' as pixels"),
        (lambda ds: ds.map(reference("torchvision.transforms.v2").RandomVerticalFlip(), "mask"), "apart"),
        (lambda ds: ds.map(FLIP).with_targets(mask=Mask(values={0: 1})), "already been read"),
        (lambda ds: ds.concat(painted(fill=0)), "The targets differ"),
        (lambda ds: fl.Loader(ds.with_columns(label=[0] * 9), 2, batch_ops=T.MixUp(1, 2)), "cannot follow"),
        (lambda ds: painted(fill=None).map(T.Pad(1)), "fill=255"),
        (lambda ds: painted(fill=None).map(T.RandomRotation(9)), "fill=255"),
        (lambda ds: painted(fill=None).map(T.RandomCrop(9, pad_if_needed=True)), "fill=255"),
        (lambda ds: epoch(painted(fill=None).map(T.CenterCrop(32))), "sample 0.*fill=255"),
    ],
)
def test_what_would_part_a_target_from_its_image_is_refused(use, remedy):
    with pytest.raises(ValueError, match=remedy):
        use(painted())


def test_steps_that_add_no_area_need_no_fill():
    steps = [T.Resize(40), T.CenterCrop(32), T.Pad(2, padding_mode="reflect"), T.Pad(1, {"mask": 9})]
    assert epoch(painted(fill=None).map(steps))["mask"][:, 0].tolist() == [[9] * 38] * 9


def test_a_pair_that_does_not_fit_names_both_files_and_the_turn(tmp_path):
    (tmp_path / "a.jpg").write_bytes(encoded(scene(40, 60), orientation=6))
    (tmp_path / "a.png").write_bytes(png(np.ones((40, 60), np.uint8)))
    dataset = fl.image_files([tmp_path / "a.jpg"]).with_columns(mask=[str(tmp_path / "a.png")])
    dataset = dataset.with_targets(mask=Mask(255, {1: 2}))
    with pytest.raises(fl.DataError, match=r"a\.jpg.*a\.png.*60x40, but its mask is 40x60.*EXIF"):
        dataset[0]
    dataset = dataset.map([T.Decode(apply_exif=False, reduce=16), FLIP])
    assert fl.from_json(dataset.to_json()) == dataset
    assert (dataset[0]["image"].shape, dataset[0]["mask"].tolist()) == ((20, 30, 3), [[2] * 30] * 20)


def test_a_mask_that_is_declared_again_is_read_from_what_is_stored():
    source = fl.from_arrays({"image": [encoded(scene(40, 60))], "mask": [png(np.ones((40, 60), np.uint8))]})
    dataset = source.with_targets(mask=Mask(values={1: 2})).map(REDUCE).with_targets(mask=Mask(values={1: 3}))
    assert dataset.map(T.Decode("L"))[0]["mask"].tolist() == [[3] * 30] * 20


def test_a_replaced_aligned_image_has_its_own_scale():
    large = [mask.repeat(2, 0).repeat(2, 1) for mask in MASKS]
    batch = epoch(untied().with_targets(mask=Aligned()).with_columns(mask=large).map(CROP))
    assert_same(batch["mask"][:, ::2, ::2], batch["image"][..., 0])


def test_a_turn_that_keeps_the_size_is_not_guessed_at():
    files = [encoded(scene(40, 60), orientation=3)]
    source = fl.from_arrays({"image": files, "twin": files, "mask": [np.ones((40, 60), np.uint8)]})
    dataset = source.with_targets(mask=Mask(), twin=Aligned())
    with pytest.raises(fl.DataError, match="sample 0.*orientation 3.*mask.*apply_exif"):
        dataset[0]
    for apply_exif in True, False:
        sample = dataset.map(T.Decode(apply_exif=apply_exif))[0]
        assert_same(sample["twin"], sample["image"])
