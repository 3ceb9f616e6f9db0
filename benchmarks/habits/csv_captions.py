"""Image and text from a data frame. The picture is not converted on opening, but by a function after the crop.
The caption becomes a tensor of tokens."""

import pathlib

import pandas as pd
import torch
from PIL import Image
from torchvision import transforms as T

WEIGHT = 1


def as_rgb(picture):
    return picture.convert("RGB")


class Captioned(torch.utils.data.Dataset):
    def __init__(self, data, transform):
        self.data, self.frame, self.transform = data, pd.read_csv(data / "labels.csv"), transform

    def __len__(self):
        return len(self.frame)

    def __getitem__(self, index):
        pixels = self.transform(Image.open(str(self.data / self.frame["path"].iloc[index])))
        return pixels, torch.tensor([*self.frame["caption"].iloc[index].encode().ljust(77, b"\0")])


def make(data: pathlib.Path, train: bool) -> dict:
    cubic = T.InterpolationMode.BICUBIC
    steps = (
        [T.RandomResizedCrop(224, (0.9, 1), interpolation=cubic)]
        if train
        else [T.Resize(224, cubic), T.CenterCrop(224)]
    )
    steps += [as_rgb, T.ToTensor(), T.Normalize([0.48, 0.46, 0.41], [0.27, 0.26, 0.28])]
    return {"dataset": Captioned(data, T.Compose(steps)), "batch_size": 32, "shuffle": train}
