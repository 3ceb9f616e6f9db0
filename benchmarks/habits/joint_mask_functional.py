"""Segmentation: a photo and its palette PNG take the same scale, padding, crop and flip, by torchvision's functions.

The mask becomes a tensor by np.array.
"""

import pathlib
import random

import numpy as np
import torch
import torchvision.transforms.functional as TF
from PIL import Image

WEIGHT = 2
SIDE = 384


class Segments(torch.utils.data.Dataset):
    def __init__(self, data, train):
        self.photos, self.masks, self.train = sorted(data.glob("photos/*/*.jpg")), data / "masks", train

    def __len__(self):
        return len(self.photos)

    def __getitem__(self, index):
        photo = Image.open(self.photos[index]).convert("RGB")
        mask = Image.open(self.masks / f"{self.photos[index].stem}.png")
        assert photo.size == mask.size
        scale = random.uniform(0.5, 2) if self.train else 1.1
        size = [int(photo.height * scale), int(photo.width * scale)]
        photo, mask = TF.resize(photo, size), TF.resize(mask, size, TF.InterpolationMode.NEAREST)
        if min(size) < SIDE:
            border = [0, 0, max(SIDE - photo.width, 0), max(SIDE - photo.height, 0)]
            photo, mask = TF.pad(photo, border), TF.pad(mask, border, fill=255)
        spare = photo.height - SIDE, photo.width - SIDE
        top, left = (random.randint(0, each) if self.train else each // 2 for each in spare)
        photo, mask = TF.crop(photo, top, left, SIDE, SIDE), TF.crop(mask, top, left, SIDE, SIDE)
        if self.train and random.random() < 0.5:
            photo, mask = TF.hflip(photo), TF.hflip(mask)
        pixels = TF.normalize(TF.to_tensor(photo), [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
        return pixels, torch.from_numpy(np.array(mask)).long()


def make(data: pathlib.Path, train: bool) -> dict:
    return {"dataset": Segments(data, train), "batch_size": 8, "shuffle": train}
