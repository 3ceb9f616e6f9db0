"""Every step that torchvision has too, and every image format, through every interface, in CPU time.

    python benchmarks/sweep.py DATA [PATTERN ...] [--interfaces NAME ...] [--rounds N] [--cache FOLDER]

DATA is as for run.py. A PATTERN picks cases by name, as "recipe *" or "* float32" does. Each figure is torchvision's
CPU time over ours. torchvision runs in this process on one thread, so it pays nothing for workers, and takes PIL
images or tensors, whichever is faster. "*" marks a figure under its target. Files have been read once before.

"DataLoader" is ours, given a feedline Dataset. "Unedited" is ours too, given torchvision's very dataset and no
workers. The commands run in this process, on files: `stats`, and `convert` to resized JPEGs in a tar.
"""

import argparse
import contextlib
import fnmatch
import functools
import io
import math
import os
import statistics
import tarfile
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

os.environ["FEEDLINE_BACKGROUND_COMPILE"] = "0"

import inputs
import numpy as np
import torch
import torchvision
from PIL import Image
from recipes import MEAN, STD, cifar_steps, jpegs, normalising, photo_crop, read_cifar, simclr_view
from torchvision.transforms import v2

import feedline as fl
import feedline.torch
from feedline import transforms as T
from feedline.tools.cli import app

SECONDS = 0.05  # the least that one measurement takes
WARM_UP_SECONDS = 0.5  # in which a loader grows its jobs, and so takes fresh memory
BILINEAR = {"interpolation": v2.InterpolationMode.BILINEAR}

# Each takes a module of transforms, and the side of the images.
STEPS = {
    "AugMix": lambda T, side: T.AugMix(),
    "AutoAugment": lambda T, side: T.AutoAugment(),
    "CenterCrop": lambda T, side: T.CenterCrop(side * 7 // 8),
    "ColorJitter": lambda T, side: T.ColorJitter(0.4, 0.4, 0.4, 0.1),
    "ElasticTransform": lambda T, side: T.ElasticTransform(sigma=side / 45),
    "GaussianBlur": lambda T, side: T.GaussianBlur(side // 20 * 2 + 1),
    "GaussianNoise": lambda T, side: T.GaussianNoise(),
    "Grayscale": lambda T, side: T.Grayscale(3),
    "JPEG": lambda T, side: T.JPEG((50, 95)),
    "Normalize": lambda T, side: T.Normalize(MEAN.tolist(), STD.tolist()),
    "Pad": lambda T, side: T.Pad(4),
    "Pad by reflection": lambda T, side: T.Pad(4, padding_mode="reflect"),
    "RandAugment": lambda T, side: T.RandAugment(),
    "RandomAdjustSharpness": lambda T, side: T.RandomAdjustSharpness(2),
    "RandomAffine": lambda T, side: T.RandomAffine(15, (0.1, 0.1), (0.9, 1.1), **BILINEAR),
    "RandomAutocontrast": lambda T, side: T.RandomAutocontrast(),
    "RandomChannelPermutation": lambda T, side: T.RandomChannelPermutation(),
    "RandomCrop": lambda T, side: T.RandomCrop(side, padding=4),
    "RandomEqualize": lambda T, side: T.RandomEqualize(),
    "RandomErasing": lambda T, side: T.RandomErasing(),
    "RandomGrayscale": lambda T, side: T.RandomGrayscale(0.2),
    "RandomHorizontalFlip": lambda T, side: T.RandomHorizontalFlip(),
    "RandomInvert": lambda T, side: T.RandomInvert(),
    "RandomPerspective": lambda T, side: T.RandomPerspective(),
    "RandomPhotometricDistort": lambda T, side: T.RandomPhotometricDistort(),
    "RandomPosterize": lambda T, side: T.RandomPosterize(4),
    "RandomResizedCrop": lambda T, side: T.RandomResizedCrop(side),
    "RandomRotation": lambda T, side: T.RandomRotation(30),
    "RandomSolarize": lambda T, side: T.RandomSolarize(1),
    "RandomVerticalFlip": lambda T, side: T.RandomVerticalFlip(),
    "Resize": lambda T, side: T.Resize(side * 5 // 8),
    "Resize, bicubic": lambda T, side: T.Resize(side * 5 // 8, v2.InterpolationMode.BICUBIC),
    "ToDtype": lambda T, side: T.ToDtype(torch.float16, scale=True),
    "TrivialAugmentWide": lambda T, side: T.TrivialAugmentWide(),
}


def photo_steps(T):
    return [*photo_crop(T), *normalising(T)]


def floats_first(T):
    return [T.ToImage(), T.ToDtype(torch.float32, scale=True), *photo_crop(T), normalising(T)[1]]


def by_epoch(T):
    crop = T.ByEpoch({0: T.RandomResizedCrop(224), 9: T.Resize((8, 8))}) if hasattr(T, "ByEpoch") else None
    return [crop, *photo_steps(T)[1:]] if crop else photo_steps(T)


class Case(NamedTuple):
    images: Callable[[], Any]
    """Gives an NCHW array, or a folder with a folder of files for each class."""
    steps: Callable[[Any], list]
    """Takes a module of transforms."""


def list_cases(data, scratch):
    @functools.cache
    def read_arrays(side, dtype):
        if side == 32:
            images = read_cifar(data / "cifar-10-batches-bin")[0][:2048]
        else:
            photos = [Image.open(path).resize((side, side)) for path in jpegs(data / "photos")[:128]]
            images = np.stack(photos * 2)
        images = np.ascontiguousarray(images.transpose(0, 3, 1, 2))
        return images if dtype == "uint8" else images / np.float32(255)

    def find_folder(name):
        return functools.partial(inputs.made, f"format-{name}", data, scratch)

    cifar = functools.partial(read_arrays, 32, "uint8")
    cases = {
        "recipe CIFAR-10": Case(cifar, cifar_steps),
        "recipe RandAugment": Case(cifar, lambda T: cifar_steps(T, [T.RandAugment()], [T.RandomErasing()])),
        "recipe SimCLR": Case(find_folder("jpeg"), lambda T: [*simclr_view(T), *normalising(T)]),
        "recipe floats first": Case(find_folder("jpeg"), floats_first),
        "recipe ByEpoch": Case(find_folder("jpeg"), by_epoch),
    }
    cases |= {f"format {name}": Case(find_folder(name), photo_steps) for name in inputs.FORMATS}
    for name, make in STEPS.items():
        for side in 32, 224:
            for dtype in "uint8", "float32":
                cases[f"step {name} {side} {dtype}"] = Case(
                    functools.partial(read_arrays, side, dtype),
                    lambda T, make=make, side=side: [make(T, side)],
                )
    return cases


class ArrayDataset(torch.utils.data.Dataset):
    def __init__(self, images, wrap, transform):
        self.images, self.wrap, self.transform = images, wrap, transform

    def __len__(self):
        return len(self.images)

    def __getitem__(self, row):
        return self.transform(self.wrap(self.images[row])), 0


def to_pil(image):
    return Image.fromarray(image.transpose(1, 2, 0))


def make_peers(images, steps):
    """Return torchvision's ways to do a case, as datasets: on PIL images if that gives tensors, and on tensors."""
    steps, datasets = steps(v2), []
    takes_pil = any(isinstance(step, v2.ToTensor | v2.ToImage) for step in steps)
    to_floats = v2.ToDtype(torch.float32, scale=True)
    on_tensors = v2.Compose([to_floats if isinstance(step, v2.ToTensor) else step for step in steps])
    if isinstance(images, Path):
        folder = functools.partial(torchvision.datasets.ImageFolder, images, is_valid_file=lambda path: True)
        datasets.append(folder(v2.Compose(steps)))
        if Path(datasets[0].samples[0][0]).suffix in (".jpg", ".png", ".webp"):
            datasets.append(
                folder(on_tensors, loader=functools.partial(torchvision.io.decode_image, mode="RGB"))
            )
        return datasets
    datasets += [ArrayDataset(images, to_pil, v2.Compose(steps))] * takes_pil
    return [*datasets, ArrayDataset(images, torch.from_numpy, on_tensors if len(steps) > 1 else steps[0])]


def in_batches(loader):
    """Return a function that takes some more batches, and counts their samples."""

    def cycle():
        while True:
            yield from loader

    batches = cycle()
    return lambda: len(next(batches)[0])


def whole_epochs(loader, column=0):
    """A loader that works ahead is timed only by whole epochs."""
    return lambda: sum(len(batch[column]) for batch in loader)


def one_by_one(function, items):
    position = 0

    def run():
        nonlocal position
        for item in items[position : position + 16]:
            function(item)
        position = (position + 16) % (len(items) - len(items) % 16)
        return 16

    return run


def make_contest(interface, images, steps):
    """Return our way to run a case through an interface, and torchvision's ways. Each counts its samples."""
    if interface in COMMANDS:
        return COMMANDS[interface](images)
    peers, size = make_peers(images, steps), int(interface.partition(" ")[2] or 0)
    if interface == "call":
        if isinstance(images, Path):
            samples = [peers[0].loader(path) for path, _ in peers[0].samples]
        else:
            samples = [*map(peers[0].wrap, images[:256])]
        ours = steps(T)
        transform = T.Compose(ours) if len(ours) > 1 else ours[0]
        return one_by_one(transform, samples), [one_by_one(peers[0].transform, samples)]
    rows = np.random.default_rng(0).permutation(len(peers[0])).tolist()
    if isinstance(images, Path):
        dataset = fl.image_folder(images).map(steps(T))
    else:
        layout = "CHW" if len(peers) == 1 else "HWC"
        pixels = images if layout == "CHW" else images.transpose(0, 2, 3, 1)
        dataset = fl.from_arrays({"image": pixels, "label": np.zeros(len(images), int)}, layout=layout).map(
            steps(T)
        )
    if interface == "ds[i]":
        for row in rows if isinstance(images, Path) else ():
            dataset[row]
        return one_by_one(dataset.__getitem__, rows), [one_by_one(peer.__getitem__, rows) for peer in peers]
    theirs = [in_batches(torch.utils.data.DataLoader(peer, size, shuffle=True)) for peer in peers]
    if interface.startswith("Loader"):
        return whole_epochs(
            fl.Loader(dataset, size, shuffle=True, output="torch", as_tuple=("image", "label"))
        ), theirs
    if interface.startswith("DataLoader"):
        return whole_epochs(feedline.torch.DataLoader(dataset, size, shuffle=True), "image"), theirs
    ours = feedline.torch.DataLoader(peers[0], size, shuffle=True)
    return whole_epochs(ours) if isinstance(images, Path) else in_batches(ours), theirs[:1]


def run_command(count, *arguments):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        app([*map(str, arguments)], standalone_mode=False)
    return count


def contest_stats(folder):
    def add_up(peer, row):
        pixels = peer[row][0]
        return pixels.sum((1, 2)), pixels.square().sum((1, 2))

    peers = make_peers(folder, lambda T: [T.ToTensor()])
    theirs = [one_by_one(functools.partial(add_up, peer), range(len(peer))) for peer in peers]
    return functools.partial(run_command, len(peers[0]), "stats", folder), theirs


def contest_convert(folder):
    def write():
        with tarfile.open(Path(scratch.name, "theirs.tar"), "w") as shard:
            for row, (image, label) in enumerate(peer):
                image.save(jpeg := io.BytesIO(), "JPEG", quality=95)
                for extension, content in ("jpg", jpeg.getvalue()), ("cls", b"%d" % label):
                    member = tarfile.TarInfo(f"{row}.{extension}")
                    member.size = len(content)
                    shard.addfile(member, io.BytesIO(content))
        return len(peer)

    scratch, peer = tempfile.TemporaryDirectory(), make_peers(folder, lambda T: [T.Resize(256)])[0]
    options = "--format=webdataset", "--resize=256", "--encode=jpeg", "--overwrite"
    return functools.partial(
        run_command, len(peer), "convert", folder, Path(scratch.name, "ours"), *options
    ), [write]


COMMANDS = {"stats": contest_stats, "convert": contest_convert}


def measure(run, seconds=SECONDS):
    began, count = time.process_time(), 0
    while (spent := time.process_time() - began) < seconds:
        count += run()
    return spent / count


def compare(ours, peers, rounds, works_ahead):
    """Return the median of the rounds' ratios, each to the faster of torchvision's ways."""
    ours()
    measure(ours, WARM_UP_SECONDS if works_ahead else SECONDS)
    for peer in peers:
        measure(peer)
    times = [(min(map(measure, peers)), measure(ours)) for _ in range(rounds)]
    return statistics.median(theirs / ours for theirs, ours in times)


LOADERS = [f"{loader} {size}" for loader in ("Loader", "DataLoader", "Unedited") for size in (1, 256)]
INTERFACES = *LOADERS, "ds[i]", "call", *COMMANDS


def get_target(name, interface):
    if interface == "call":
        return 0.5 if name.startswith("step") else 1
    return 2


def takes(peer):
    try:
        peer[0]
    except (TypeError, ValueError, RuntimeError):
        return False
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("patterns", nargs="*", default=["*"], metavar="PATTERN")
    parser.add_argument("--interfaces", nargs="+", default=INTERFACES, choices=INTERFACES, metavar="NAME")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cache", type=Path, metavar="FOLDER", help="where to keep the inputs that are made")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    print(" " * 44 + "".join(f"{interface:>16}" for interface in arguments.interfaces))
    ratios = {interface: [] for interface in arguments.interfaces}
    with tempfile.TemporaryDirectory() as scratch:
        for name, case in list_cases(arguments.data, arguments.cache or Path(scratch)).items():
            if not any(fnmatch.fnmatch(name, pattern) for pattern in arguments.patterns):
                continue
            images, line = case.images(), f"{name:44}"
            if not takes(make_peers(images, case.steps)[0]):
                continue
            for interface in arguments.interfaces:
                if interface in COMMANDS and not name.startswith("format"):
                    line += " " * 16
                    continue
                try:
                    ratio = compare(
                        *make_contest(interface, images, case.steps), arguments.rounds, "Loader" in interface
                    )
                except fl.DataError:
                    line += f"{'refused ':>16}"
                    continue
                ratios[interface].append((ratio, ratio < get_target(name, interface)))
                line += f"{ratio:15.2f}{'*' if ratios[interface][-1][1] else ' '}"
            print(line, flush=True)
    means = (
        statistics.geometric_mean([ratio for ratio, _ in column] or [math.nan]) for column in ratios.values()
    )
    misses = (f"{sum(is_under for _, is_under in column)} of {len(column)}" for column in ratios.values())
    print(f"{'geometric mean':44}" + "".join(f"{mean:15.2f} " for mean in means))
    print(f"{'under the target':44}" + "".join(f"{count:>15} " for count in misses))


if __name__ == "__main__":
    main()
