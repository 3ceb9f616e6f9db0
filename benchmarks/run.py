"""feedline beside the installed peers, as ratios.

    python benchmarks/run.py DATA [SUITE ...] [--rounds N] [--json FILE] [--cache FOLDER]
                             [--against CHECKOUT] [--no-peers]

DATA holds `cifar-10-batches-bin/` and `photos/`, with a folder of JPEGs for each class. Each contender has a
process of its own and is warmed up. They then take turns, so that a slow minute of the machine hits them all.
A ratio is the median of the rounds' ratios.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path
from typing import NamedTuple

import inputs
from contender import OTHER, Contender


class Ratio(NamedTuple):
    first: str
    second: str
    target: float | None = None


def _photo_ratios(*targets):
    pairs = [
        ("ours.photos", "peers.photos_dali"),
        ("ours.photos", "ours.photos_no_index"),
        ("ours.photos_first_epoch", "ours.photos_no_index"),
        ("ours.photos_no_index", "peers.photos_dali"),
        ("ours.photos_no_index", "peers.photos_v2"),
        ("ours.photos", "peers.photos_v2"),
    ]
    return [Ratio(*pair, *targets[number : number + 1]) for number, pair in enumerate(pairs)]


_TFDATA_RATIOS = [
    Ratio("ours.photos", "peers.photos_tfdata", 4.5),
    Ratio("ours.photos_no_index", "peers.photos_tfdata", 2.5),
    Ratio("ours.photos_first_epoch", "peers.photos_tfdata", 2),
]

# Each suite's input, and what it compares.
SUITES = {
    "cifar": ("cifar", [
        Ratio("ours.cifar", "peers.cifar_mlx", 5),
        Ratio("ours.cifar", "peers.cifar_dali"),
        Ratio("ours.cifar", "peers.cifar_torchvision"),
        Ratio("ours.cifar", "peers.cifar_limit", 0.88),
        Ratio("ours.cifar_cutout", "ours.cifar", 0.85),
        Ratio("ours.cifar_erasing", "ours.cifar", 0.85),
        Ratio("ours.cifar", "ours.cifar_one_worker", 1.6),
        Ratio("ours.cifar_one_worker busy", "ours.cifar_one_worker", 0.5),
    ]),
    "randaugment": ("cifar", [Ratio("ours.cifar_randaugment", "peers.cifar_randaugment_torchvision", 120)]),
    "randaugment-10k": ("few-cifar", [Ratio("ours.cifar_randaugment", "peers.cifar_randaugment_torchvision", 120)]),
    "photos": ("photos", [
        Ratio("ours.photos", "peers.photos_tfdata", 4.5),
        *_photo_ratios(4.6, 1.5, 0.75, 1.25, 2),
        Ratio("ours.photos_cached", "peers.photos_dali", 15),
        Ratio("ours.photos_mindrecord", "ours.photos", 1),
        Ratio("ours.photos_tar", "ours.photos", 1),
    ]),
    "tfdata": ("photos", _TFDATA_RATIOS),
    "tfdata-4:2:0": ("4:2:0", _TFDATA_RATIOS),
    "real-size": ("photos-100k", [Ratio("ours.photos", "ours.photos_2000", 0.9)]),
    "zip": ("photos", [
        Ratio("ours.photos_zip_stored", "ours.photos", 0.8),
        Ratio("ours.photos_zip_deflated", "ours.photos", 0.8),
    ]),
    "evaluation": ("photos", [Ratio("ours.evaluation", "peers.evaluation_v2", 1.8)]),
    "busy": ("photos", [
        Ratio("ours.photos busy", "peers.photos_v2 busy", 1),
        Ratio("ours.photos busy", "ours.photos"),
        Ratio("ours.photos_one_worker busy", "ours.photos_one_worker", 0.8),
    ]),
    "4:2:0": ("4:2:0", _photo_ratios()),
    "12mp": ("12mp", _photo_ratios()),
    "24mp": ("24mp", [Ratio("ours.photos", "peers.photos_dali")]),
    "png-photos": ("png-photos", [Ratio("ours.photos", "peers.photos_v2", 3)]),
    "png-cifar": ("png-cifar", [
        Ratio("ours.cifar_files", "peers.cifar_files_v2", 15),
        Ratio("ours.cifar_files", "ours.cifar_files_one_worker", 1.7),
    ]),
    "png-parquet": ("png-cifar", [
        Ratio("ours.cifar_parquet", "peers.cifar_parquet_v2", 15),
        Ratio("ours.cifar_parquet", "ours.cifar_parquet_one_worker", 1.7),
    ]),
    "semantic": ("semantic", [
        Ratio("ours.semantic", "peers.semantic_albumentations", 5),
        Ratio("ours.semantic", "peers.semantic_v2", 7),
    ]),
    "semantic-tenfold": ("semantic-tenfold", [Ratio("ours.semantic", "peers.semantic_albumentations")]),
    "pairs": ("pairs", [Ratio("ours.pairs", "peers.pairs_opencv", 3)]),
    "mosaic": ("detection", [
        Ratio("ours.mosaic", "peers.mosaic_ultralytics", 4),
        Ratio("ours.mosaic_first_epoch", "peers.mosaic_ultralytics", 1.5),
        Ratio("ours.mosaic_cached", "peers.mosaic_ultralytics_ram", 3.5),
    ]),
    "mosaic-masks": ("detection", [Ratio("ours.mosaic_masks", "peers.mosaic_masks_ultralytics", 4)]),
    "detr": ("detection", [Ratio("ours.detr", "peers.detr_v2", 10)]),
    "lsj": ("detection", [Ratio("ours.lsj", "peers.lsj_v2", 10)]),
    "switch-cifar": ("cifar", [Ratio("switched.cifar_ours", "switched.cifar_torch", 50)]),
    "switch-photos": ("photos", [
        Ratio("switched.folder_ours", "switched.folder_torch", 5),
        Ratio("switched.timm_ours", "switched.timm_torch", 5),
    ]),
    "switch-coco": ("detection", [Ratio("switched.coco_ours", "switched.coco_torch", 8)]),
    "modern": ("photos", [
        Ratio("ours.modern", "peers.modern_torchvision", 2),
        Ratio("ours.modern", "peers.modern_v2", 2),
    ]),
    "simclr": ("photos", [
        Ratio("ours.simclr", "peers.simclr_torchvision", 3),
        Ratio("ours.simclr", "peers.simclr_v2", 3),
        Ratio("ours.simclr", "peers.simclr_albumentations", 1),
    ]),
    "pillow-cifar": ("few-cifar", [Ratio("ours.cifar_pillow_steps", "peers.cifar_torchvision", 1)]),
    "pillow-photos": ("photos", [Ratio("ours.photos_pillow_steps", "peers.photos_torchvision", 1)]),
}  # fmt: skip


def runs_feedline(name):
    return name.startswith(("ours.", OTHER)) or name.endswith("_ours")


def contest(ratios, against, peers):
    """A suite's contenders in their turns, and its ratios. Each of ours is next to the other checkout's."""
    names, added = [], []
    for name in dict.fromkeys(name for ratio in ratios for name in ratio[:2]):
        if against and runs_feedline(name):
            added.append(Ratio(name, OTHER + name, 0.95))
            names += added[-1][:2]
        elif peers or runs_feedline(name):
            names.append(name)
    return names, [*ratios, *added]


def measure(names, root, rounds, other):
    """Each contender's rate and memory in every round. One that cannot start is left out."""
    contenders = {}
    try:
        for name in names:
            contenders[name] = Contender(name, root, other)
            try:
                contenders[name].rate()
            except (EOFError, ConnectionError):
                print(f"  {name} is left out, for the reason above")
                contenders.pop(name).stop()
        results = {name: {"rates": [], "megabytes": []} for name in contenders}
        for number in range(rounds):
            backwards = other and number % 2  # so that neither checkout always goes first
            for name, contender in [*contenders.items()][:: -1 if backwards else 1]:
                results[name]["rates"].append(contender.rate())
                results[name]["megabytes"].append(contender.megabytes())
        return results
    finally:
        for contender in contenders.values():
            contender.stop()


def report(results, ratios):
    for name, result in results.items():
        first, *_, last = result["megabytes"] * 2
        memory = f"   {first:,.0f} MB in the first round, {last:,.0f} in the last" * runs_feedline(name)
        print(f"  {name:38}{statistics.median(result['rates']):10,.0f} images a second{memory}")
    for first, second, target in ratios:
        if first in results and second in results:
            each = [a / b for a, b in zip(results[first]["rates"], results[second]["rates"], strict=True)]
            median = statistics.median(each)
            verdict = f"   target {target}: {'met' if median >= target else 'MISSED'}" if target else ""
            print(f"  {f'{first} / {second}':64}{median:7.2f} ({min(each):.2f} to {max(each):.2f}){verdict}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"by default all: {', '.join(SUITES)}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, help="where to save every round's figures")
    parser.add_argument("--cache", type=Path, metavar="FOLDER", help="where to keep the inputs that are made")
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="another feedline, to compare with")
    parser.add_argument("--no-peers", dest="peers", action="store_false", help="run only feedline")
    arguments = parser.parse_args()
    if arguments.against and not (arguments.against / "src/feedline").is_dir():
        parser.error(f"{arguments.against} is not a checkout of feedline: it has no src/feedline")
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()!r}. There are: {', '.join(SUITES)}")
    everything = {}
    with tempfile.TemporaryDirectory() as scratch:
        for suite in arguments.suites or SUITES:
            print(suite, flush=True)
            input_name, ratios = SUITES[suite]
            names, ratios = contest(ratios, arguments.against, arguments.peers)
            root = inputs.made(input_name, arguments.data, arguments.cache or Path(scratch))
            everything[suite] = measure(names, root, arguments.rounds, arguments.against)
            report(everything[suite], ratios)
    if arguments.json:
        arguments.json.write_text(json.dumps(everything, indent=1))


if __name__ == "__main__":
    main()
