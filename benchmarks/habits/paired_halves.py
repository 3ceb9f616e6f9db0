"""Image to image: one file is cut into two halves, which share draws made with `random`.
A new Compose of Lambdas is built for every sample."""

import pathlib
import random

import torch
from PIL import Image
from torchvision import transforms as T

WEIGHT = 1


def steps_for(left, top, mirrors):
    steps = [T.Resize((286, 286), T.InterpolationMode.BICUBIC)]
    steps.append(T.Lambda(lambda picture: picture.crop((left, top, left + 256, top + 256))))
    if mirrors:
        steps.append(T.Lambda(lambda picture: picture.transpose(Image.FLIP_LEFT_RIGHT)))
    return T.Compose([*steps, T.ToTensor(), T.Normalize([0.5] * 3, [0.5] * 3)])


class Halves(torch.utils.data.Dataset):
    def __init__(self, paths, train):
        self.paths, self.train = paths, train

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        both = Image.open(self.paths[index]).convert("RGB")
        width, height = both.size
        drawn = (
            (random.randint(0, 30), random.randint(0, 30), random.random() < 0.5)
            if self.train
            else (15, 15, False)
        )
        steps = steps_for(*drawn)
        source, target = both.crop((0, 0, width // 2, height)), both.crop((width // 2, 0, width, height))
        return {"source": steps(source), "target": steps(target), "path": str(self.paths[index])}


def make(data: pathlib.Path, train: bool) -> dict:
    return {"dataset": Halves(sorted(data.glob("pairs/*.jpg")), train), "batch_size": 4, "shuffle": train}
