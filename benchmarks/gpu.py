"""Images a second that arrive on a GPU, beside torch's DataLoader with pinned memory.

    python benchmarks/gpu.py DATA [--workers N] [--rounds N] [--device cuda]

DATA is as for run.py. The contenders are warmed up and then take turns.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import inputs
import torch
from peers import PillowCifar, tensor_images, v2_steps
from recipes import CIFAR_BATCH, PHOTO_BATCH, cifar_steps, normalising, photo_crop
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.transforms import v2

import feedline as fl
from feedline import transforms as T


def contenders(cifar, photos, workers, device):
    """For each recipe, loaders by name. The first is torch's."""

    def theirs(data, batch_size):
        options = {"pin_memory": device.type == "cuda", "persistent_workers": True}
        return DataLoader(data, batch_size, shuffle=True, num_workers=workers, **options)

    def ours(data, batch_size, **options):
        options |= {"output": "torch", "device": device, "as_tuple": ("image", "label")}
        return fl.Loader(data, batch_size, shuffle=True, workers=workers, **options)

    augmented = fl.open(cifar).map(cifar_steps(T))
    return {
        "CIFAR-10 (target: a million when resident)": {
            "DataLoader": theirs(
                PillowCifar(cifar, transforms.Compose(cifar_steps(transforms))), CIFAR_BATCH
            ),
            "feedline": ours(augmented, CIFAR_BATCH),
            "feedline, resident": ours(augmented, CIFAR_BATCH, resident=True),
        },
        "Photos (target: 3x)": {
            "DataLoader": theirs(tensor_images(photos, v2_steps(photo_crop(v2))), PHOTO_BATCH),
            "feedline": ours(fl.open(photos).map(photo_crop(T) + normalising(T)), PHOTO_BATCH),
        },
    }


def rate(loader, device):
    count, start = 0, time.perf_counter()
    while time.perf_counter() - start < 1:
        for images, labels in loader:
            images.to(device, non_blocking=True)
            count += len(labels.to(device, non_blocking=True))
    torch.get_device_module(device).synchronize()
    return count / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", type=torch.device, default="cuda")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        roots = (inputs.made(name, arguments.data, Path(scratch)) for name in ("cifar", "photos"))
        for recipe, loaders in contenders(*roots, arguments.workers, arguments.device).items():
            _, *rounds = (
                [rate(loader, arguments.device) for loader in loaders.values()]
                for _ in range(arguments.rounds + 1)
            )
            print(recipe)
            for column, name in enumerate(loaders):
                median = statistics.median(rates[column] for rates in rounds)
                ratio = statistics.median(rates[column] / rates[0] for rates in rounds)
                print(f"  {name:20}{median:12,.0f} images a second{ratio:8.1f}x")


if __name__ == "__main__":
    main()
