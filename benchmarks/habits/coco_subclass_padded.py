"""Detection: a subclass of CocoDetection moves the photo by torchvision's functions, and the boxes by hand.
Sizes differ, so the collate_fn copies each into a batch of zeros and makes a mask of the padding."""

import contextlib
import pathlib
import random

import torch
import torchvision.transforms.functional as TF
from torchvision.datasets import CocoDetection

WEIGHT = 1


class Boxed(CocoDetection):
    train = False

    def __getitem__(self, index):
        photo, found = super().__getitem__(index)
        width, height = photo.size
        boxes = torch.tensor([each["bbox"] for each in found], dtype=torch.float32)
        boxes[:, :2] += boxes[:, 2:] / 2
        boxes /= torch.tensor([width, height] * 2)
        if self.train and random.random() < 0.5:
            photo, boxes[:, 0] = TF.hflip(photo), 1 - boxes[:, 0]
        photo = TF.resize(photo, random.randrange(480, 801, 32) if self.train else 640, max_size=1333)
        pixels = TF.normalize(TF.to_tensor(photo), [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
        labels = torch.tensor([each["category_id"] for each in found])
        return pixels, {"boxes": boxes, "labels": labels, "size": torch.tensor(pixels.shape[-2:])}


def padded(samples):
    photos, targets = zip(*samples, strict=False)
    height, width = (max(photo.shape[axis] for photo in photos) for axis in (1, 2))
    batch = torch.zeros(len(photos), 3, height, width, dtype=photos[0].dtype)
    is_padding = torch.ones(len(photos), height, width, dtype=torch.bool)
    for row, photo in enumerate(photos):
        batch[row, :, : photo.shape[1], : photo.shape[2]].copy_(photo)
        is_padding[row, : photo.shape[1], : photo.shape[2]] = False
    return batch, is_padding, targets


def make(data: pathlib.Path, train: bool) -> dict:
    with contextlib.redirect_stdout(None):
        dataset = Boxed(data, data / "boxes.json")
    dataset.train, dataset.ids = train, dataset.ids[::4]
    return {"dataset": dataset, "batch_size": 2, "shuffle": train, "collate_fn": padded}
