"""ImageFolder whose transform is a small class of the user's that holds a Compose and calls it.
Every step inside is torchvision's."""

import pathlib

import torch
from torchvision import datasets
from torchvision import transforms as T

WEIGHT = 1


class Recipe:
    def __init__(self, train):
        shaping = (
            [T.RandomResizedCrop(224), T.RandomHorizontalFlip()]
            if train
            else [T.Resize(256), T.CenterCrop(224)]
        )
        numbers = [
            T.PILToTensor(),
            T.ConvertImageDtype(torch.float32),
            T.Normalize([0.48, 0.46, 0.41], [0.23] * 3),
        ]
        self.steps = T.Compose(shaping + numbers)

    def __call__(self, picture):
        return self.steps(picture)


def make(data: pathlib.Path, train: bool) -> dict:
    return {
        "dataset": datasets.ImageFolder(data / "photos", Recipe(train)),
        "batch_size": 32,
        "shuffle": train,
    }
