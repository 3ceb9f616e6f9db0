"""Time and peak memory of opening an image folder or a table of it, beside torchvision's `ImageFolder`.

    python benchmarks/scan_folder.py [--files N] [--classes N] [--rounds N]

The files are empty, with ImageNet's names, in a temporary folder. Every scan runs in a new process, in turn,
with the folders in the page cache, and is timed after the imports.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from fresh_process import measure

FEEDLINE = "from feedline import image_folder"
# Arrow imports pandas, where that is installed, at its first array.
TABLE = "from feedline import from_table, image_folder; import pyarrow.compute; pyarrow.array([0])"
CONTENDERS = {
    "torchvision": ("from torchvision.datasets import ImageFolder", "ImageFolder(root + '/images')"),
    "feedline": (FEEDLINE, "image_folder(root + '/images')"),
    "fl.open": ("from feedline import open as open_dataset", "open_dataset(root + '/images')"),
    "feedline, CSV": (TABLE, "image_folder(root + '/images', labels=root + '/labels.csv')"),
    "from_table, paths": (
        TABLE,
        "from_table(root + '/paths.csv', image='file', label='label', root=root + '/images')",
    ),
    "from_table, ids": (
        TABLE,
        "from_table(root + '/labels.csv', image='id', label='label', root=root + '/images')",
    ),
}


def write_folder(root: Path, files: int, classes: int) -> None:
    names = [f"n{number:08}" for number in range(classes)]
    for name in names:
        (root / "images" / name).mkdir(parents=True)
    with (root / "labels.csv").open("w") as table, (root / "paths.csv").open("w") as paths:
        print("file,label,score", file=paths)
        print("id,label", file=table)
        for number in range(files):
            name = names[number % classes]
            (root / "images" / name / f"{name}_{number}.JPEG").touch()
            print(f"{name}_{number},{name}", file=table)
            print(f"{name}/{name}_{number}.JPEG,{name},{number / files:.4f}", file=paths)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--files", type=int, default=1_000_000)
    parser.add_argument("--classes", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        write_folder(Path(root), arguments.files, arguments.classes)
        rounds = [
            {name: measure(*code, root) for name, code in CONTENDERS.items()} for _ in range(arguments.rounds)
        ]
    medians = {name: statistics.median(each[name][0] for each in rounds) for name in CONTENDERS}
    print(f"{'':20}{'median s':>10}{'/ torchvision':>16}{'peak MB':>10}")
    for name, seconds in medians.items():
        peak = max(each[name][1] for each in rounds) / 1e6
        print(f"{name:20}{seconds:10.3f}{seconds / medians['torchvision']:16.2f}{peak:10.1f}")


if __name__ == "__main__":
    main()
