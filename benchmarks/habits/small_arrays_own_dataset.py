"""Semi-supervised learning: CIFAR's arrays in a Dataset of the user's, which also returns the index."""

import pathlib
import pickle

import torch
from PIL import Image
from torchvision import transforms as T

WEIGHT = 0


class Thumbnails(torch.utils.data.Dataset):
    def __init__(self, images, transform):
        self.images, self.transform = images, transform

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.images[index])), index


def make(data: pathlib.Path, train: bool) -> dict:
    rows = pickle.loads((data / "cifar-10-batches-py/data_batch_1").read_bytes(), encoding="latin1")["data"]
    steps = [T.RandomCrop(32, 4, padding_mode="reflect"), T.RandomHorizontalFlip()] if train else []
    steps = T.Compose([*steps, T.ToTensor(), T.Normalize([0.49, 0.48, 0.45], [0.25, 0.24, 0.26])])
    dataset = Thumbnails(rows.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), steps)
    return {"dataset": dataset, "batch_size": 64, "shuffle": train}
