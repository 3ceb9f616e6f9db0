"""ImageFolder with timm's create_transform, RandAugment and erasing, under a DistributedSampler.
It is how the vision transformers' repositories train."""

import pathlib

from timm.data import create_transform
from torch.utils.data import DistributedSampler
from torchvision import datasets

WEIGHT = 3


def make(data: pathlib.Path, train: bool) -> dict:
    strong = {
        "auto_augment": "rand-m9-mstd0.5-inc1",
        "color_jitter": 0.4,
        "re_prob": 0.25,
        "re_mode": "pixel",
    }
    transform = create_transform(224, is_training=train, interpolation="bicubic", **(strong if train else {}))
    dataset = datasets.ImageFolder(data / "photos", transform)
    sampler = DistributedSampler(dataset, num_replicas=1, rank=0, shuffle=train)
    return {"dataset": dataset, "batch_size": 32, "sampler": sampler, "drop_last": train}
