"""Medical scans: a PNG is made grey, resized and slightly turned."""

import pathlib

import torch
from PIL import Image
from torchvision import transforms as T

WEIGHT = 0


class Scans(torch.utils.data.Dataset):
    def __init__(self, paths, transform):
        self.paths, self.transform = paths, transform

    def __len__(self):
        return 2 * len(self.paths)

    def __getitem__(self, index):
        return self.transform(Image.open(self.paths[index // 2]).convert("L")), torch.zeros(14)


def make(data: pathlib.Path, train: bool) -> dict:
    turning = [T.RandomAffine(10, (0.05, 0.05), interpolation=T.InterpolationMode.BILINEAR)] if train else []
    steps = T.Compose([T.Resize(224), *turning, T.ToTensor(), T.Normalize([0.5], [0.25])])
    return {"dataset": Scans(sorted(data.glob("sharp/*.png")), steps), "batch_size": 16, "shuffle": train}
