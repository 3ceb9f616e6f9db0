"""Diffusion: load() inside `with open`, Pillow's resize by hand, then np.array, slices and arithmetic.
It returns a transposed float array and a dict of conditions."""

import pathlib
import random

import numpy as np
import torch
from PIL import Image

WEIGHT = 3


class Squares(torch.utils.data.Dataset):
    def __init__(self, paths, side, train):
        self.paths, self.side, self.train = paths, side, train
        self.classes = sorted({path.parent.name for path in paths})

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        with open(self.paths[index], "rb") as file:
            picture = Image.open(file)
            picture.load()
        picture, side = picture.convert("RGB"), self.side
        if min(picture.size) >= 2 * side:
            picture = picture.resize((picture.width // 2, picture.height // 2), Image.BOX)
        factor = side / min(picture.size)
        pixels = np.array(
            picture.resize((round(picture.width * factor), round(picture.height * factor)), Image.BICUBIC)
        )
        top, left = ((length - side) // 2 for length in pixels.shape[:2])
        pixels = pixels[top : top + side, left : left + side]
        if self.train and random.random() < 0.5:
            pixels = pixels[:, ::-1]
        label = np.array(self.classes.index(self.paths[index].parent.name))
        return (pixels.astype(np.float32) / 127.5 - 1).transpose(2, 0, 1), {"class": label}


def make(data: pathlib.Path, train: bool) -> dict:
    dataset = Squares(sorted(data.glob("photos/*/*.jpg")), 256, train)
    return {"dataset": dataset, "batch_size": 16, "shuffle": train, "drop_last": True}
