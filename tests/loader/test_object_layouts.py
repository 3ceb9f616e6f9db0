"""The three layouts of objects in a batch, in every output."""

import numpy as np
import pytest
from support import assert_same, reference
from support.painted import samples, scenes

import feedline as fl
from feedline import transforms as T

SIZED = scenes(size=(83, 91))


def peek(dataset=SIZED, batch_size=7, **options):
    return fl.Loader(dataset, batch_size, seed=0, **{"workers": 0, **options}).peek()


def test_flat_and_padded_hold_what_the_list_does():
    rows = peek()["objects"]
    flat, padded = (peek(collate={"objects": how})["objects"] for how in ("flat", fl.collate.Pad(multiple=3)))
    assert padded["valid"].shape == (7, 6)
    for row, objects in enumerate(rows):
        for name, values in objects.items():
            assert_same(flat[name][flat["sample"] == row], values)
            assert_same(padded[name][row][padded["valid"][row]], values)
            assert not padded[name][row, len(values) :].any()
    assert rows[0]["masks"].shape == (0, 83, 91)
    assert "valid_pixels" not in peek(collate={"objects": "pad"})


@pytest.mark.parametrize("how", ["list", "flat", "pad"])
def test_masks_and_the_instance_map_are_padded_with_their_image(how):
    dataset = scenes().map(T.InstanceMap(4), "objects", "map")
    batch = peek(dataset, 4, collate={"image": fl.collate.Pad(multiple=32), "objects": how})
    height, width = batch["image"].shape[1:3]
    masks = (
        batch["objects"][3]["masks"]
        if how == "list"
        else batch["objects"]["masks"][-3:].reshape(-1, height, width)[-3:]
    )
    own = samples(dataset)[3]["objects"]["masks"]
    assert_same(masks, np.pad(own, [(0, 0), (0, height - own.shape[1]), (0, width - own.shape[2])]))
    assert batch["map"].shape == (4, height // 4, width // 4)


def test_what_does_not_fit_is_an_error_that_names_the_sample():
    with pytest.raises(fl.DataError, match="sample 4 has 4 'objects', so they cannot be padded to 3"):
        peek(collate={"objects": fl.collate.Pad(3)})
    with pytest.raises(fl.DataError, match="masks in 'objects' cannot be one array, as sample 1"):
        peek(scenes(), collate={"image": "list", "objects": "flat"})
    with pytest.raises(ValueError, match='takes "list", "pad" or'):
        peek(collate={"image": "flat"})


@pytest.mark.parametrize("how", ["list", "flat", "pad"])
def test_a_rank_with_no_rows_gets_fields_of_no_rows(how):
    loader = fl.Loader(SIZED.select([1]), 2, rank=1, world_size=2, workers=0, collate={"objects": how})
    with pytest.warns(UserWarning, match="no rows"):
        (batch,) = loader
    assert batch["objects"] == [] if how == "list" else batch["objects"]["boxes"].shape[::2] in [(0,), (0, 4)]


@pytest.mark.parametrize("how", ["list", "flat", "pad"])
@pytest.mark.parametrize(("output", "device"), [("torch", None), ("torch", "cpu"), ("jax", None)])
def test_every_output_has_the_same_values(output, device, how):
    library, dataset = reference(output), SIZED.map([T.Mosaic(64), T.ToTensor()])
    got, expected = (
        peek(dataset, collate={"objects": how}, **each)["objects"]
        for each in ({"output": output, "device": device}, {})
    )
    for one, other in zip(got, expected, strict=True) if how == "list" else [(got, expected)]:
        assert list(one) == list(other)
        for name in one:
            assert isinstance(one[name], library.Tensor if output == "torch" else library.Array)
            np.testing.assert_array_equal(one[name], other[name])


def test_processes_give_the_same_bytes():
    dataset, options = (
        SIZED.map([T.Mosaic(64), T.RandomHorizontalFlip()]),
        {"seed": 0, "collate": {"objects": "flat"}},
    )
    loader = fl.Loader(dataset, 4, workers=1, executor="processes", **options)
    assert_same(list(loader), list(fl.Loader(dataset, 4, workers=0, **options)))
    assert loader.stats()["samples"] == 10


def test_editing_a_batch_changes_nothing_else():
    dataset = SIZED.cache()
    expected = samples(SIZED)
    for _ in range(3):
        assert_same(made := samples(dataset), expected)
        for values in (values for sample in made for values in sample["objects"].values()):
            values[...] = 9


@pytest.mark.parametrize("layout", ["list", "flat", "pad"])
def test_batches_of_objects_that_are_made_together_are_cut_apart(layout):
    rows = [{"boxes": np.tile([1.0, 2, 6 + row, 9], (row % 4, 1))} for row in range(9)]
    dataset = fl.from_arrays({"image": np.zeros((9, 16, 20, 3), np.uint8), "objects": rows})
    dataset = dataset.with_targets(objects=fl.targets.Objects("xyxy")).map(T.RandomHorizontalFlip())
    joined, single = (fl.Loader(dataset, 2, seed=0, workers=n, collate={"objects": layout}) for n in (1, 0))
    assert joined._runner.worker.can_join_batches
    joined._runner.sizer.batches_per_job = 3
    np.testing.assert_equal(list(joined), list(single))


@pytest.mark.parametrize(("batch_size", "collate"), [(1, None), (2, "list"), (2, "pad")])
def test_batches_of_any_sizes_that_are_made_together_are_collated_apart(batch_size, collate):
    images = [np.full((9 + row, 30 - row, 3), row, np.uint8) for row in range(11)]
    dataset = fl.from_arrays({"image": images, "label": np.arange(11)})
    dataset = dataset.map([T.RandomHorizontalFlip(), T.ColorJitter(0.5), T.ToTensor()])
    joined, single = (
        fl.Loader(dataset, batch_size, seed=0, workers=n, collate=collate, last="pad") for n in (1, 0)
    )
    joined._runner.sizer.batches_per_job = 3
    vars(joined._runner.worker)["_add_batch"] = None  # so that no job falls back on single batches
    np.testing.assert_equal(list(joined), list(single))
    assert joined._runner.sizer.max_batches == 4 // batch_size
