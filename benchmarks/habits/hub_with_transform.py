"""A Hugging Face dataset with an Image column, which loads each picture, and with_transform over a batch of rows.
The collate_fn stacks them into a dict."""

import csv
import pathlib

import datasets
import torch
from torchvision import transforms as T

WEIGHT = 2


def gather(rows):
    pixels = (
        torch.stack([row["pixel_values"] for row in rows]).to(memory_format=torch.contiguous_format).float()
    )
    return {"pixel_values": pixels, "labels": torch.tensor([row["label"] for row in rows])}


def make(data: pathlib.Path, train: bool) -> dict:
    with open(data / "labels.csv") as file:
        rows = [*csv.DictReader(file)]
    columns = {
        "image": [{"bytes": (data / row["path"]).read_bytes(), "path": None} for row in rows],
        "label": [int(row["label"]) for row in rows],
    }
    table = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())
    steps = (
        [T.RandomResizedCrop(224), T.RandomHorizontalFlip()] if train else [T.Resize(224), T.CenterCrop(224)]
    )
    transform = T.Compose([*steps, T.ToTensor(), T.Normalize([0.5], [0.5])])

    def add_pixels(batch):
        batch["pixel_values"] = [transform(picture.convert("RGB")) for picture in batch["image"]]
        return batch

    return {
        "dataset": table.with_transform(add_pixels),
        "batch_size": 32,
        "shuffle": train,
        "collate_fn": gather,
    }
