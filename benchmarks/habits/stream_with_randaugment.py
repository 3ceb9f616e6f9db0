"""An IterableDataset reads its worker's share of encoded files, and shuffles them in a buffer before decoding."""

import io
import pathlib
import random

import torch
from PIL import Image
from torchvision.transforms import v2

WEIGHT = 0


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, paths, train):
        self.paths, self.train = paths, train
        shaping = (
            [v2.RandomResizedCrop(224), v2.RandAugment()] if train else [v2.Resize(232), v2.CenterCrop(224)]
        )
        self.transform = v2.Compose([*shaping, v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])

    def __len__(self):
        return len(self.paths)

    def __iter__(self):
        worker, waiting = torch.utils.data.get_worker_info(), []
        paths = self.paths[worker.id :: worker.num_workers] if worker else self.paths
        for path in paths:
            waiting.append(path.read_bytes())
            while len(waiting) > (0 if path is paths[-1] else 20):
                content = waiting.pop(random.randrange(len(waiting)) if self.train else 0)
                yield self.transform(Image.open(io.BytesIO(content)).convert("RGB"))


def make(data: pathlib.Path, train: bool) -> dict:
    return {"dataset": Stream(sorted(data.glob("photos/*/*.jpg")), train), "batch_size": 32}
