"""The plainest hand-written Dataset: open, convert, self.transform, and a dict with the label, path and index.
Its steps are of version 2."""

import csv
import pathlib

import torch
from PIL import Image
from torchvision.transforms import v2

WEIGHT = 1


class Records(torch.utils.data.Dataset):
    def __init__(self, data, transform):
        with open(data / "labels.csv") as file:
            self.records = [(str(data / row["path"]), int(row["label"])) for row in csv.DictReader(file)]
        self.transform = transform

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        path, label = self.records[index]
        return {
            "image": self.transform(Image.open(path).convert("RGB")),
            "label": label,
            "path": path,
            "index": index,
        }


def make(data: pathlib.Path, train: bool) -> dict:
    steps = (
        [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()]
        if train
        else [v2.Resize(256), v2.CenterCrop(224)]
    )
    steps += [
        v2.ToImage(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize([0.48, 0.46, 0.41], [0.27, 0.26, 0.28]),
    ]
    return {"dataset": Records(data, v2.Compose(steps)), "batch_size": 32, "shuffle": train}
