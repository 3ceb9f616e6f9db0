"""Users' functions in `batch_ops`."""

import numpy as np
import pytest
from support import assert_same, noise, reference

import feedline as fl
from feedline import transforms as T

IMAGES = noise(11, 5, 7, 3)
ROWS = fl.from_arrays({"image": IMAGES, "label": np.arange(11)})
MASKED = ROWS.with_columns(mask=IMAGES[..., 0]).with_targets(mask=fl.targets.Mask())


def loader(batch_ops, dataset=ROWS, **options):
    return fl.Loader(dataset, 4, batch_ops=batch_ops, **{"seed": 1, "workers": 0} | options)


def same(batch):
    return batch


def noted(batch, rng, epoch, index):
    return batch | {"noise": rng.random(len(index)), "row": index, "epoch": [epoch] * len(index)}


def mirrored(batch):
    return {**batch, "image": batch["image"][:, :, ::-1]}


def test_it_gets_the_whole_batch_and_a_seeded_rng():
    dataset = ROWS.keep("image")
    first, second = (list(each) for each in [loader([noted, mirrored], dataset, shuffle=True)] * 2)
    for batch in first:
        assert_same(batch["image"], IMAGES[batch["row"], :, ::-1])
        assert batch["image"].flags.c_contiguous
    assert second[0]["epoch"].tolist() == [1] * 4
    assert len({batch["noise"][0] for batch in first + second}) == 6
    assert_same(list(loader([noted, mirrored], dataset, shuffle=True, workers=2)), first)
    next(iter(stopped := loader([noted, mirrored], dataset, shuffle=True)))
    (resumed := loader([noted, mirrored], dataset, shuffle=True)).load_state_dict(stopped.state_dict())
    assert_same(list(resumed), first[1:])
    one, other = (loader(noted, rank=rank, world_size=2).peek()["noise"][0] for rank in (0, 1))
    assert one != other


def test_it_runs_in_processes():
    assert_same(list(loader(noted, workers=1, executor="processes")), list(loader(noted)))


def test_mixers_beside_it_draw_as_they_do_alone():
    mix = T.RandomChoice([T.MixUp(1.0, 11), T.CutMix(1.0, 11)])
    assert_same(list(loader([same, mix, mirrored])), [*map(mirrored, loader(mix))])
    before = ROWS.map(T.RandomHorizontalFlip(1.0))
    assert_same(list(loader([mirrored, mix])), list(loader(mix, before)))
    sometimes = loader(T.RandomApply([mirrored]))
    assert {(next(iter(sometimes))["image"] == IMAGES[:4]).all() for _ in range(12)} == {True, False}
    assert "across the batch: python: same" in loader([same, mix]).explain()


@pytest.mark.parametrize("name", ["image", "label"])
def test_as_tuple_may_leave_out_a_column_that_is_mixed(name):
    mix = T.RandomChoice([T.MixUp(1.0, 11), T.Identity()], p=[1, 0])
    one_hot = ROWS.map([T.OneHot(11), T.TypeCast("float32")], "label")
    assert_same(loader(mix, one_hot, as_tuple=name).peek(), (loader(mix, one_hot).peek()[name],))


def test_mixers_alone_give_a_batch_of_no_rows_their_columns():
    mix = T.RandomChoice([T.MixUp(1.0, 11), T.CutMix(1.0, 11)])
    with pytest.warns(Warning, match="no rows"):
        (batch,) = loader(mix, ROWS.select([0]), rank=1, world_size=2)
    assert (batch["image"].shape, batch["label"].shape) == ((0, 5, 7, 3), (0, 11))


def test_as_tuple_may_name_what_it_adds_and_it_sees_valid():
    def weighted(batch):
        return batch | {"weight": batch["valid"] * batch["label"]}

    *_, (weight, _) = loader(weighted, last="pad", as_tuple=("weight", "valid"))
    assert weight.tolist() == [8, 9, 10, 0]
    with pytest.raises(ValueError, match="no column 'wieght'"):
        loader(same, as_tuple=("wieght",)).peek()


def test_a_batch_of_no_rows_has_the_same_columns():
    with pytest.warns(Warning, match="no rows"):
        (batch,) = loader([T.MixUp(1.0, 11), noted], ROWS.select([0]), rank=1, world_size=2)
    assert (batch["label"].shape, batch["noise"].shape) == ((0, 11), (0,))


def test_what_it_returns_is_not_shared():
    kept = np.zeros(4)
    batch = loader(lambda batch: batch | {"kept": kept, "twin": batch["image"]}).peek()
    assert not np.shares_memory(batch["kept"], kept)
    assert not np.shares_memory(batch["twin"], batch["image"])


def test_targets_cannot_be_forgotten():
    with pytest.raises(fl.DataError, match=r"not 'mask'.*keeps_geometry"):
        loader(mirrored, MASKED).peek()
    both = loader(lambda batch: mirrored(batch) | {"mask": batch["mask"][:, :, ::-1]}, MASKED).peek()
    assert_same(both["mask"], both["image"][..., 0])
    inverted = fl.keeps_geometry(lambda batch: batch | {"image": ~batch["image"]})
    assert_same(loader([inverted, noted], MASKED).peek()["image"], ~IMAGES[:4])
    with pytest.raises(fl.DataError, match="keep the images' size"):
        loader(fl.keeps_geometry(lambda batch: batch | {"image": batch["image"][:, 1:]}), MASKED).peek()
    with pytest.raises(ValueError, match="cannot follow"):
        loader([same, T.MixUp(1.0, 11)], MASKED)


@pytest.mark.parametrize(
    ("batch_ops", "message"),
    [
        (lambda batch: None, "Return the batch"),
        (lambda batch: {"image": batch["image"]}, "left out 'label'"),
        (lambda batch: batch | {"image": batch["image"][1:]}, "3 rows, but the batch has 4"),
        (lambda batch: batch | {"lam": 0.5}, "'lam': it has no rows"),
        (lambda batch: batch | {"odd": [None] * 4}, "not an array"),
        (lambda images, labels: (images, labels), "one dict of columns"),
        ([same, T.ToTensor()], "Give it to map"),
    ],
)
def test_mistakes_are_named(batch_ops, message):
    with pytest.raises((fl.DataError, TypeError), match=message):
        loader(batch_ops).peek()


@pytest.mark.parametrize("options", [{}, {"channels_last": True}, {"device": "cpu", "channels_last": True}])
def test_it_sees_finished_numpy_images_whatever_the_output(options):
    torch = reference("torch")

    def red(batch):
        assert (batch["image"].dtype, batch["image"].shape[1:]) == (np.float32, (3, 5, 7))
        return batch | {"red": torch.from_numpy(batch["image"])[:, 0], "image": -batch["image"]}

    dataset, steps = ROWS.map(T.ToTensor()), [T.CutMix(1.0, 11), red]
    batch = loader(steps, dataset, output="torch", **options).peek()
    assert_same({name: each.numpy() for name, each in batch.items()}, loader(steps, dataset).peek())
    assert batch["image"].is_contiguous(memory_format=torch.channels_last) == bool(options)


def test_other_libraries_mixers_are_refused_with_the_remedy():
    v2, timm = reference("torchvision.transforms.v2"), reference("timm.data")
    mixup = v2.MixUp(num_classes=11)
    for step in mixup, v2.RandomChoice([mixup]), timm.Mixup(num_classes=11), timm.FastCollateMixup():
        with pytest.raises(TypeError, match=r"T\.MixUp\(alpha"):
            loader(step)
