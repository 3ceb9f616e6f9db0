"""What the tests of the Loader and of its hand-off to frameworks share."""

import numpy as np
from support import MEAN, STD, noise

import feedline as fl
from feedline import transforms as T
from feedline.core.spec import Spec
from feedline.engine.dataset import make_dataset
from feedline.engine.source import Table

RECIPE = [T.RandomCrop((8, 6), padding=2), T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(MEAN, STD)]
# The environment of processes that form a group: gloo, on the CPU, on this machine alone.
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}


def pictures(count, height=9, width=7):
    """Each row's label is its number."""
    return fl.from_arrays({"image": noise(count, height, width, 3), "label": np.arange(count)})


def augmented(count):
    return pictures(count).map(RECIPE)


def numbers(count):
    return fl.from_arrays({"label": np.arange(count)})


def labels(batches):
    return [batch["label"].tolist() for batch in batches]


def ranks_of(dataset, batch_size, world_size, **arguments):
    return [
        fl.Loader(dataset, batch_size, rank=rank, world_size=world_size, workers=0, **arguments)
        for rank in range(world_size)
    ]


def in_step(loaders):
    """Every rank's batches, step by step."""
    return [batch for step in zip(*loaders, strict=True) for batch in step]


def as_numpy(batch):
    return {
        name: values if isinstance(values, list) else np.asarray(values) for name, values in batch.items()
    }


class _Sharded(Table):
    title = "shards"

    def identity(self):
        return str(id(self))

    def __init__(self, blocks, first):
        self.blocks, self.first, self.ends = blocks, first, np.cumsum([*map(sum, blocks)])
        self.columns = dict.fromkeys(["label", "file"], Spec(np.int64, ()))

    def __len__(self):
        return int(self.ends[-1])

    def read(self, name, indices):
        return self.first + (indices if name == "label" else np.searchsorted(self.ends, indices, "right"))


def sharded(files, first=0):
    """Each file is a count of rows, or a list of its blocks' counts. Labels and files are numbered from `first`."""
    return make_dataset(
        _Sharded([np.atleast_1d(each).tolist() for each in files], first), call=("sharded", {})
    )
