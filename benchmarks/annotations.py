"""CPU time and memory of opening a COCO file the size of train2017, beside pycocotools.

    python benchmarks/annotations.py DATA [--images N] [--objects N] [--rounds N]

DATA needs `dense/coco-tiny/`, whose annotations are repeated and dealt to empty files at random in a temporary folder.
Each contender runs in a new process, in turn, with the file in the page cache, and is timed after its imports.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

FEEDLINE = "from feedline import coco"
CONTENDERS = {
    "pycocotools": ("from pycocotools.coco import COCO", "COCO(file)"),
    "feedline": (FEEDLINE, "coco(images, file)"),
    "feedline, masks": (FEEDLINE, "coco(images, file, masks=True, crowds=True)"),
}
MEASURE = """
import re, sys, time
images, file = sys.argv[1:]
{}
memory = lambda field: int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
before, start = memory("VmRSS"), time.process_time()
data = {}
print(time.process_time() - start, memory("VmRSS") - before, memory("VmHWM") - before)
"""


def write_set(tiny: Path, folder: Path, file: Path, images: int, objects: int) -> None:
    real, chance = json.loads(tiny.read_text()), random.Random(0)
    models = real["images"]
    places = {each["id"]: place for place, each in enumerate(models)}
    entries = [
        models[row % len(models)] | {"id": row, "file_name": f"{row:012}.jpg"} for row in range(images)
    ]
    folder.mkdir()
    for entry in entries:
        (folder / entry["file_name"]).touch()
    # An object goes to a copy of its own image, whose size its RLE has. The rest of it is written out once.
    bodies = []
    for each in real["annotations"]:
        rest = {key: value for key, value in each.items() if key not in ("id", "image_id")}
        bodies.append((places[each["image_id"]], json.dumps(rest, separators=(",", ": "))[:-1]))
    with file.open("w") as out:
        out.write(f'{{"images": {json.dumps(entries)}, "annotations": [')
        for number in range(objects):
            place, body = bodies[number % len(bodies)]
            row = chance.randrange(place, images, len(models))
            out.write(f'{"," * bool(number)}{body},"image_id": {row},"id": {number}}}')
        out.write(f'], "categories": {json.dumps(real["categories"])}}}')


def measure(setup: str, load: str, *paths: Path) -> list[float]:
    """CPU seconds, and the bytes above what `setup` left: afterwards, and at the peak."""
    command = [sys.executable, "-Wignore", "-c", MEASURE.format(setup, load), *paths]
    return [*map(float, subprocess.check_output(command, text=True).splitlines()[-1].split())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--images", type=int, default=118_000)
    parser.add_argument("--objects", type=int, default=860_000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    tiny = arguments.data / "dense/coco-tiny/annotations/instances_train2017.json"
    with tempfile.TemporaryDirectory() as root:
        folder, file = Path(root, "images"), Path(root, "instances.json")
        write_set(tiny, folder, file, arguments.images, arguments.objects)
        print(f"A file of {file.stat().st_size / 1e6:.0f} MB")
        rounds = [
            {name: measure(*code, folder, file) for name, code in CONTENDERS.items()}
            for _ in range(arguments.rounds)
        ]
    print(f"{'':20}{'CPU s':>10}{'held MB':>10}{'peak MB':>10}")
    for name in CONTENDERS:
        seconds, held, peak = map(statistics.median, zip(*(each[name] for each in rounds), strict=True))
        print(f"{name:20}{seconds:10.2f}{held / 1e6:10.0f}{peak / 1e6:10.0f}")


if __name__ == "__main__":
    main()
