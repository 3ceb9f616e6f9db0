"""Self-distillation: the file's bytes are opened from a BytesIO, and give two large and six small views in a dict.
The collate_fn stacks the views of each size into one tensor."""

import io
import pathlib
import random

import torch
from PIL import Image, ImageFilter, ImageOps
from torchvision import transforms as T

WEIGHT = 2


def spoil(picture):
    if random.random() < 0.5:
        picture = picture.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))
    return ImageOps.solarize(picture) if random.random() < 0.05 else picture


def view(side, scale, train):
    if train:
        steps = [
            T.RandomResizedCrop(side, scale, interpolation=T.InterpolationMode.BICUBIC),
            T.RandomHorizontalFlip(),
        ]
        steps += [T.RandomApply([T.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8), T.RandomGrayscale(0.2), spoil]
    else:
        steps = [
            T.Resize(side, T.InterpolationMode.BICUBIC),
            T.CenterCrop(side),
            T.ColorJitter(hue=(0.05, 0.05)),
        ]
    return T.Compose([*steps, T.ToTensor(), T.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])])


class Unlabelled(torch.utils.data.Dataset):
    def __init__(self, paths, train):
        self.paths, self.large, self.small = paths, view(224, (0.32, 1), train), view(96, (0.05, 0.32), train)

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        try:
            picture = Image.open(io.BytesIO(self.paths[index].read_bytes())).convert(mode="RGB")
        except OSError as error:
            raise RuntimeError(f"sample {index} is unreadable") from error
        return {
            "large": [self.large(picture) for _ in range(2)],
            "small": [self.small(picture) for _ in range(6)],
        }


def by_size(samples):
    return {
        size: torch.stack([each for sample in samples for each in sample[size]])
        for size in ("large", "small")
    }


def make(data: pathlib.Path, train: bool) -> dict:
    dataset = Unlabelled(sorted(data.glob("photos/*/*.jpg"))[::2], train)
    return {"dataset": dataset, "batch_size": 8, "shuffle": train, "collate_fn": by_size}
