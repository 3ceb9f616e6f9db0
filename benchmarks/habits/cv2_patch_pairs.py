"""Super-resolution: two PNGs through cv2.imdecode become floats whole, and only then is a small patch sliced from each.
Flips are cv2's, and the channels are swapped last."""

import pathlib
import random

import cv2
import numpy as np
import torch

WEIGHT = 2
PATCH, SCALE = 48, 4


def floats_of(path):
    return cv2.imdecode(np.frombuffer(path.read_bytes(), np.uint8), cv2.IMREAD_COLOR).astype(np.float32) / 255


class Patches(torch.utils.data.Dataset):
    def __init__(self, data, train):
        self.data, self.names, self.train = (
            data,
            sorted(path.name for path in data.glob("sharp/*.png")),
            train,
        )

    def __len__(self):
        return 2 * len(self.names)

    def __getitem__(self, index):
        name = self.names[index % len(self.names)]
        small, sharp = floats_of(self.data / "small" / name), floats_of(self.data / "sharp" / name)
        top, left = (
            random.randint(0, side - PATCH) if self.train else index % 50 for side in small.shape[:2]
        )
        pair = {
            "small": small[top : top + PATCH, left : left + PATCH],
            "sharp": sharp[top * SCALE : (top + PATCH) * SCALE, left * SCALE : (left + PATCH) * SCALE],
        }
        for axis in 0, 1:
            if self.train and random.random() < 0.5:
                pair = {key: cv2.flip(patch, axis) for key, patch in pair.items()}
        pair = {key: cv2.cvtColor(patch, cv2.COLOR_BGR2RGB).transpose(2, 0, 1) for key, patch in pair.items()}
        return {key: torch.from_numpy(patch) for key, patch in pair.items()} | {"name": name}


def make(data: pathlib.Path, train: bool) -> dict:
    cv2.setNumThreads(0)
    return {"dataset": Patches(data, train), "batch_size": 16, "shuffle": train}
