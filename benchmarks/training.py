"""The same small network trained on CIFAR-10 through feedline and through torchvision: accuracy and time.

    python benchmarks/training.py DATA [--seeds N] [--epochs N]

DATA is as for run.py. A seed gives both the same first weights, and each its own order and augmentations.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

import torch
from peers import PillowCifar
from recipes import WORKERS, cifar_steps, normalising
from torch.utils.data import DataLoader
from torchvision import transforms

import feedline as fl
from feedline import transforms as T

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from cifar10_torch import count_correct, network, train_step

BATCH_SIZE, TEST_BATCH_SIZE = 128, 500


def through_feedline(root, seed):
    train, test = fl.cifar10(root).map(cifar_steps(T)), fl.cifar10(root, "test").map(normalising(T))
    options = {"workers": WORKERS, "output": "torch", "as_tuple": ("image", "label")}
    return (
        fl.Loader(train, BATCH_SIZE, shuffle=True, seed=seed, last="drop", **options),
        fl.Loader(test, TEST_BATCH_SIZE, **options),
    )


def through_torchvision(root, seed):
    train = PillowCifar(root, transforms.Compose(cifar_steps(transforms)))
    test = PillowCifar(root, transforms.Compose(normalising(transforms)), "test_batch.bin")
    options = {"generator": torch.Generator().manual_seed(seed), "persistent_workers": True}
    return (
        DataLoader(train, BATCH_SIZE, shuffle=True, drop_last=True, num_workers=WORKERS, **options),
        DataLoader(test, TEST_BATCH_SIZE),
    )


def trained(train, test, seed, epochs):
    """Test accuracy, and the seconds that training took."""
    torch.manual_seed(seed)
    model = network().to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, epochs * len(train))
    start = time.perf_counter()
    for _ in range(epochs):
        for images, labels in train:
            train_step(model, optimizer, images, labels)
            schedule.step()
    seconds = time.perf_counter() - start
    return float(count_correct(model, test)) / len(test.dataset), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=10)
    arguments = parser.parse_args()
    root, results = arguments.data / "cifar-10-batches-bin", {through_feedline: [], through_torchvision: []}
    for seed in range(arguments.seeds):
        for loaders, runs in results.items():
            runs.append(trained(*loaders(root, seed), seed, arguments.epochs))
    for loaders, runs in results.items():
        accuracies, seconds = zip(*runs, strict=True)
        print(
            f"{loaders.__name__:22}accuracy {statistics.mean(accuracies):.1%} "
            f"({', '.join(f'{each:.1%}' for each in accuracies)}), {statistics.median(seconds):.0f} s a run"
        )


if __name__ == "__main__":
    main()
