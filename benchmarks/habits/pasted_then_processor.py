"""A vision-language model's Dataset: the photo is pasted on a square canvas and given to a Hugging Face processor.
The collate_fn pads the tokens and stacks the pictures. It has no random steps."""

import csv
import pathlib

import torch
from PIL import Image
from transformers import CLIPImageProcessor

WEIGHT = 1


class Conversations(torch.utils.data.Dataset):
    def __init__(self, data, processor):
        with open(data / "labels.csv") as file:
            self.data, self.rows, self.processor = data, [*csv.DictReader(file)], processor

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        photo = Image.open(self.data / self.rows[index]["path"]).convert("RGB")
        side = max(photo.size)
        canvas = Image.new(photo.mode, (side, side), (122, 116, 104))
        canvas.paste(photo, ((side - photo.width) // 2, (side - photo.height) // 2))
        pixels = self.processor(canvas, return_tensors="pt")["pixel_values"][0]
        return {"image": pixels, "tokens": torch.tensor([*self.rows[index]["caption"].encode()])}


def together(samples):
    tokens = torch.nn.utils.rnn.pad_sequence([sample["tokens"] for sample in samples], batch_first=True)
    return {
        "images": torch.stack([sample["image"] for sample in samples]),
        "tokens": tokens,
        "seen": tokens != 0,
    }


def make(data: pathlib.Path, train: bool) -> dict:
    processor = CLIPImageProcessor(size={"shortest_edge": 336}, crop_size={"height": 336, "width": 336})
    return {
        "dataset": Conversations(data, processor),
        "batch_size": 16,
        "shuffle": train,
        "collate_fn": together,
    }
