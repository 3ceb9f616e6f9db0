"""One size for each batch: drawn, or that of an aspect-ratio bucket."""

import json
from collections import Counter

import numpy as np
import pytest
from PIL import Image
from support import assert_same, noise
from support.painted import scenes

import feedline as fl
from feedline import transforms as T

SIZES = [(9, 13), (12, 12), (17, 10)]
BUCKETS = [(18, 9), (12, 12), (9, 18)]
SHAPES = [(41, 19)] * 13 + [(23, 25)] * 21 + [(15, 33)] * 9


def rows(shapes=SHAPES):
    images = [
        np.random.default_rng(n).integers(0, 256, (*each, 3), np.uint8) for n, each in enumerate(shapes)
    ]
    return fl.from_arrays({"image": images, "row": np.arange(len(shapes))}), images


def steps_of(dataset, global_batch, world_size=1, state=None, epoch=0, **options):
    """For each step, the batches of all ranks."""
    loaders = [
        fl.Loader(
            dataset,
            global_batch // world_size,
            **{"seed": 3, "workers": 0, "rank": rank, "world_size": world_size} | options,
        )
        for rank in range(world_size)
    ]
    for loader in loaders:
        loader.load_state_dict(state) if state else loader.set_epoch(epoch)
    return list(zip(*loaders, strict=True))


def samples_of(steps):
    return [pair for step in steps for each in step for pair in zip(each["row"], each["image"], strict=True)]


def sizes_of(steps):
    sizes = [{batch["image"].shape[1:3] for batch in step} for step in steps]
    assert all(len(each) == 1 for each in sizes)
    return [each.pop() for each in sizes]


def by_pillow(image, height, width, resample):
    """In two calls, which fix the order of the passes."""
    return np.asarray(
        Image.fromarray(image).resize((width, len(image)), resample).resize((width, height), resample)
    )


def bucketed(dataset, **options):
    return dataset.map(T.BatchChoice([T.ResizeAndCrop(size, **options) for size in BUCKETS]))


def test_each_image_is_resampled_once_to_its_batch_size():
    dataset, images = rows()
    resized = dataset.map(T.BatchChoice([T.Resize(size) for size in SIZES]))
    steps = steps_of(resized, 4, shuffle=True)
    assert set(sizes_of(steps)) == set(SIZES)
    for row, image in samples_of(steps):
        assert_same(image, by_pillow(images[row], *image.shape[:2], Image.BILINEAR))
    assert sizes_of(steps) != sizes_of(steps_of(resized, 4, shuffle=True, epoch=1))
    assert sizes_of(steps) != sizes_of(steps_of(resized, 4, shuffle=True, seed=4))


def test_sizes_are_equally_likely():
    dataset = fl.from_arrays({"image": noise(600, 2, 2, 1)}).map(T.BatchChoice([*map(T.Resize, SIZES)]))
    assert all(160 < count < 240 for count in Counter(sizes_of(steps_of(dataset, 1))).values())


@pytest.mark.parametrize("sampler", [None, fl.samplers.AspectBuckets(BUCKETS)], ids=["drawn", "buckets"])
@pytest.mark.parametrize("length", [3, 37, 43])  # 37 leaves a step so thin that ranks borrow for it
def test_one_global_batch_gives_the_same_bytes(sampler, length):
    sizes = [*BUCKETS, (16, 16)]
    dataset = rows(SHAPES[:length])[0].map(T.BatchChoice([*map(T.RandomResizedCrop, sizes)]))
    options = {"shuffle": True, "sampler": sampler}
    expected = samples_of(steps_of(dataset, 6, **options))
    assert sorted(row for row, _ in expected) == list(range(length))
    for more in {"world_size": 2}, {"world_size": 3, "workers": 2}, {"fuse": False}:
        sizes_of(steps := steps_of(dataset, 6, **options, **more))
        assert_same(samples_of(steps), expected)
    loader = fl.Loader(dataset, 3, seed=3, rank=0, world_size=2, workers=0, **options)
    for _ in loader:
        if position := (state := json.loads(json.dumps(loader.state_dict())))["position"]:
            assert_same(samples_of(steps_of(dataset, 6, state=state, **options)), expected[position:])


@pytest.mark.parametrize("kind", [T.Resize, T.RandomResizedCrop, T.Letterbox, T.ResizeAndCrop])
def test_targets_follow(kind):
    dataset = scenes(size=(81, 93)).with_targets(matrix=fl.targets.Matrix())
    chosen = dataset.map([T.BatchChoice([kind((24, 31)), kind((35, 22))]), T.RandomHorizontalFlip()])
    sizes = set()
    for epoch in range(3):
        for (batch,) in steps_of(chosen, 3, epoch=epoch):
            sizes.add(size := batch["image"].shape[1:3])
            for image, objects in zip(batch["image"], batch["objects"], strict=True):
                assert objects["masks"].shape[1:] == image.shape[:2]
                assert (objects["boxes"] <= size[::-1] * 2).all()
        if kind is not T.RandomResizedCrop:  # whose draws are keyed by its name
            plain = {
                size: steps_of(dataset.map([kind(size), T.RandomHorizontalFlip()]), 3, epoch=epoch)
                for size in sizes
            }
            for step, (batch,) in enumerate(steps_of(chosen, 3, epoch=epoch)):
                assert_same(batch, plain[batch["image"].shape[1:3]][step][0])
    assert len(sizes) == 2


def test_a_mask_and_valid_pixels_follow_a_letterbox():
    dataset, images = rows()
    dataset = dataset.with_columns(mask=[np.ones(each.shape[:2], np.uint8) for each in images])
    dataset = dataset.with_targets(mask=fl.targets.Mask(fill=0)).map(
        T.BatchChoice([*map(T.Letterbox, SIZES)])
    )
    for (batch,) in steps_of(dataset, 8, collate={"image": "pad"}):
        assert_same(batch["valid_pixels"], batch["mask"] == 1)


def test_batches_that_end_at_one_size_are_not_joined():
    dataset = rows()[0].map([T.BatchChoice([*map(T.Resize, SIZES)]), T.CenterCrop(5)])
    assert not fl.Loader(dataset, 2)._runner.worker.can_join_batches


def test_it_fuses_with_decoding_and_works_without_a_loader(tmp_path):
    for number, image in enumerate(rows()[1][:3]):
        Image.fromarray(image).save(tmp_path / f"{number}.png")
    choice = T.BatchChoice([*map(T.RandomResizedCrop, SIZES)])
    dataset = fl.image_files(sorted(tmp_path.iterdir())).map([choice, T.ToTensor()])
    assert f"fused: Decode() > {choice!r} > ToTensor()" in fl.Loader(dataset, 2).explain()
    assert dataset[0]["image"].shape[1:] in SIZES
    assert dataset.map(lambda image: -image).arrays()["image"].shape[2:] in SIZES
    assert fl.from_json(dataset.to_json()) == dataset


@pytest.mark.parametrize("steps", [[], [T.Resize(3), T.Letterbox(3)], [T.CenterCrop(3)], [32, 64]])
def test_other_steps_are_refused(steps):
    with pytest.raises(ValueError, match="one kind"):
        T.BatchChoice(steps)


def test_resize_and_crop_against_pillow():
    image = noise(23, 41, 3)
    covering = by_pillow(image, 11, 20, Image.BICUBIC)
    assert_same(T.ResizeAndCrop((11, 15), interpolation="bicubic")(image), covering[:, 2:17])
    crops = {T.ResizeAndCrop((11, 15), "random", "bicubic")(image, seed=seed).tobytes() for seed in range(60)}
    assert crops == {covering[:, left : left + 15].tobytes() for left in range(6)}


def test_only_remainders_leave_their_bucket():
    dataset, sampler = bucketed(rows()[0]), fl.samplers.AspectBuckets(BUCKETS)
    own, dropped = [BUCKETS[0]] * 13 + [BUCKETS[1]] * 21 + [BUCKETS[2]] * 9, set()
    for epoch in range(12):
        steps = steps_of(dataset, 4, sampler=sampler, epoch=epoch)
        assert [len(batch["row"]) for (batch,) in steps] == [4] * 10 + [3]
        moved = [row for row, image in samples_of(steps) if image.shape[:2] != own[row]]
        assert len(moved) <= 2 + 3
        kept = samples_of(steps_of(dataset, 4, sampler=sampler, epoch=epoch, last="drop"))
        dropped |= {own[row] for row in set(range(43)) - {row for row, _ in kept}}
    assert dropped == set(BUCKETS)
    *_, (last,) = steps_of(dataset, 4, sampler=sampler, last="pad")
    assert last["valid"].tolist() == [True, True, True, False]


def test_a_global_batch_may_span_steps_but_not_cut_them():
    dataset, sampler = bucketed(rows()[0]), fl.samplers.AspectBuckets(BUCKETS, global_batch=8)
    assert_same(*(samples_of(steps_of(dataset, size, sampler=sampler)) for size in (8, 2)))
    with pytest.raises(ValueError, match="global_batch=3"):
        steps_of(dataset, 3, sampler=sampler)
    next(iter(loader := fl.Loader(dataset, 2, seed=3, sampler=sampler, workers=0)))
    with pytest.raises(ValueError, match="would mix"):
        steps_of(dataset, 4, state=loader.state_dict(), sampler=sampler)
    with pytest.raises(ValueError, match="saved with the order"):
        steps_of(dataset, 2, state=loader.state_dict(), sampler=fl.samplers.AspectBuckets(BUCKETS))


def order_of(dataset, image_sizes=None):
    sampler = fl.samplers.AspectBuckets(BUCKETS, image_sizes)
    return fl.Loader(dataset, 2, sampler=sampler, seed=0)._runner.worker.order.describe()


def test_sizes_come_from_upright_headers(tmp_path, monkeypatch):
    for number, shape in enumerate([(40, 20), (20, 40), (20, 40), (30, 30)]):
        exif = Image.Exif()
        exif[0x0112] = 6 if number == 2 else 1
        Image.fromarray(noise(*shape, 3)).save(tmp_path / f"{number}.jpg", exif=exif)
    (tmp_path / "4.jpg").write_bytes(b"not an image")
    dataset, upright = (
        fl.image_files(sorted(tmp_path.iterdir())),
        [(40, 20), (20, 40), (40, 20), (30, 30), (1, 1)],
    )
    with monkeypatch.context() as patch:
        patch.delattr("feedline.io.decoder.BatchDecoder.decode")
        assert order_of(dataset) == order_of(dataset, upright)
        both = dataset.select([3, 2]).concat(dataset.map(T.Decode(apply_exif=False)).select([2]))
        assert order_of(both) == order_of(both, [(30, 30), (40, 20), (20, 40)])
    loader = fl.Loader(bucketed(dataset), 2, sampler=fl.samplers.AspectBuckets(BUCKETS), on_error="skip")
    with pytest.warns(Warning, match="4.jpg"):
        assert sum(len(batch["image"]) for batch in loader) == 4


def test_sizes_come_from_annotations(tmp_path):
    shapes = [(40, 20), (20, 40), (30, 30)]
    images = [{"id": n, "file_name": f"{n}.jpg", "height": h, "width": w} for n, (h, w) in enumerate(shapes)]
    box = {"id": 1, "image_id": 0, "category_id": 1, "bbox": [1, 1, 5, 5]}
    document = {"images": images, "annotations": [box], "categories": [{"id": 1, "name": "a"}]}
    (tmp_path / "a.json").write_text(json.dumps(document))
    for number, shape in enumerate(shapes):
        Image.fromarray(noise(*shape, 3)).save(tmp_path / f"{number}.jpg")
    dataset = fl.coco(tmp_path, tmp_path / "a.json")
    (tmp_path / "1.jpg").unlink()
    assert order_of(dataset) == order_of(dataset, shapes)


def test_bad_sizes_are_refused():
    dataset, images = rows()
    with pytest.raises(ValueError, match="Give it image_sizes"):
        order_of(fl.from_sequence([(image, 0) for image in images]))
    with pytest.raises(ValueError, match="2 image_sizes"):
        order_of(dataset, [(1, 2), (3, 4)])
    with pytest.raises(ValueError, match="number 1 is"):
        fl.samplers.AspectBuckets([(1, 2), (0, 4)])
    with pytest.raises(TypeError, match="height, width"):
        fl.samplers.AspectBuckets([0.5, 1, 2])
