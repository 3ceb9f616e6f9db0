"""Rows that a split or a sampler holds out never reach the other side."""

import numpy as np
import pytest
from support import noise, reference

import feedline as fl
from feedline import transforms as T

FILES = fl.image_files([f"{number}.png" for number in range(41)]).keep("path")
ARRAYS = fl.from_arrays({"path": np.arange(41)})


@pytest.mark.parametrize(
    "dataset",
    [
        FILES.concat(FILES.select(range(9))),
        FILES.concat(fl.image_files([f"{number}.png" for number in range(30, 50)]).keep("path")),
        FILES.select(np.arange(41).repeat(5)).cache(),
        ARRAYS.concat(ARRAYS).concat(ARRAYS),
    ],
)
def test_a_split_keeps_the_rows_of_one_image_together(dataset):
    train, val = (list(part.arrays()["path"]) for part in dataset.split([0.8, 0.2]))
    assert not {*train} & {*val}
    assert len(train) + len(val) == len(dataset)
    assert abs(len(val) - len(dataset) / 5) <= 5


def mosaics(labels):
    objects = [{"boxes": [[0.0, 0, 9, 9]], "labels": [label]} for label in labels]
    rows = fl.from_arrays({"image": noise(len(objects), 9, 9, 3), "objects": objects})
    return rows.with_targets(objects=fl.targets.Objects("xyxy"))


MOSAIC = T.Mosaic(16, scale=(0.5, 0.5))
EVEN = np.arange(12) % 2 == 0


@pytest.mark.parametrize(
    ("dataset", "sampler", "seen"),
    [
        (mosaics(range(12)).map(MOSAIC), fl.samplers.Weighted(EVEN, 48), range(0, 12, 2)),
        (mosaics(range(12)).map(MOSAIC), fl.samplers.Weighted(EVEN, replacement=False), range(0, 12, 2)),
        (
            mosaics(range(5)).map(MOSAIC).concat(mosaics(range(5, 12)).map(MOSAIC)),
            fl.samplers.Weighted(EVEN, 48),
            range(0, 12, 2),
        ),
        (
            mosaics(range(5)).concat(mosaics(range(5, 12))).map(MOSAIC),
            fl.samplers.Mixture([0, 1]),
            range(5, 12),
        ),
    ],
)
def test_partners_come_only_from_rows_that_the_sampler_gives(dataset, sampler, seen):
    samples = [
        each["labels"]
        for batch in fl.Loader(dataset, 6, sampler=sampler, seed=0)
        for each in batch["objects"]
    ]
    assert set(np.concatenate(samples).tolist()) == set(seen)
    assert max(len({*labels}) for labels in samples) > 1


def test_the_dataloader_refuses_partners_beside_a_sampler_that_holds_rows_out():
    data, loaders = reference("torch.utils.data"), reference("feedline.torch")
    dataset = mosaics(range(12)).map(MOSAIC)
    for sampler in data.SubsetRandomSampler(range(8)), data.WeightedRandomSampler(EVEN, 12), [0, 1, 2]:
        with pytest.raises(ValueError, match="partners.*select"):
            iter(loaders.DataLoader(dataset, 4, sampler=sampler))
    for sampler in data.RandomSampler(dataset, num_samples=4), data.DistributedSampler(dataset, 3, 0):
        assert len(next(iter(loaders.DataLoader(dataset, 4, sampler=sampler)))["objects"]) == 4
