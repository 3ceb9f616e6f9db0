"""torchvision's tutorial: `decode_image` gives a tensor, and every step works on that."""

import pathlib
import warnings

import torch
from torchvision.io import decode_image
from torchvision.transforms import v2

WEIGHT = 0
warnings.filterwarnings("ignore", module="torchvision.io")


class Files(torch.utils.data.Dataset):
    def __init__(self, paths, transform):
        self.paths, self.transform = paths, transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.transform(decode_image(str(self.paths[index]), "RGB")), index


def make(data: pathlib.Path, train: bool) -> dict:
    steps = [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()] if train else [v2.Resize((224, 224))]
    steps += [v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5] * 3, [0.25] * 3)]
    return {
        "dataset": Files(sorted(data.glob("photos/*/*.jpg")), v2.Compose(steps)),
        "batch_size": 32,
        "shuffle": train,
    }
