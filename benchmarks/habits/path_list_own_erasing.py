"""Re-identification: a list of (path, identity, camera), a resize, a padded crop and erasing of its own.

The collate_fn unzips the tuples and drops some fields.
"""

import pathlib
import random

import torch
from PIL import Image
from torchvision import transforms as T

WEIGHT = 1


def blot(pixels):
    if random.random() < 0.5:
        tall, wide = random.randint(8, pixels.size(1) // 2), random.randint(8, pixels.size(2) // 2)
        top, left = random.randint(0, pixels.size(1) - tall), random.randint(0, pixels.size(2) - wide)
        for channel, value in enumerate([0.49, 0.48, 0.45]):
            pixels[channel, top : top + tall, left : left + wide] = value
    return pixels


class People(torch.utils.data.Dataset):
    def __init__(self, entries, transform=None):
        self.entries, self.transform = entries, transform

    def __len__(self):
        return len(self.entries)

    def __getitem__(self, index):
        path, identity, camera = self.entries[index]
        picture = Image.open(path).convert("RGB")
        if self.transform is not None:
            picture = self.transform(picture)
        return picture, identity, camera, path


def unzip(samples):
    pictures, identities, cameras, _ = zip(*samples, strict=False)
    return torch.stack(pictures, dim=0), torch.tensor(identities), cameras


def make(data: pathlib.Path, train: bool) -> dict:
    entries = [(str(path), n // 4, n % 6) for n, path in enumerate(sorted(data.glob("photos/*/*.jpg")))]
    moving = [T.RandomHorizontalFlip(), T.Pad(10), T.RandomCrop((256, 128))] if train else []
    steps = [
        T.Resize((256, 128)),
        *moving,
        T.ToTensor(),
        T.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
    dataset = People(entries, T.Compose(steps + [blot] * train))
    return {"dataset": dataset, "batch_size": 32, "shuffle": train, "collate_fn": unzip}
