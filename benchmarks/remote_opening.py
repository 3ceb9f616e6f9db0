"""What it takes to open remote tar shards that carry counts. The stores are on loopback.

python benchmarks/remote_opening.py [--scale 0.1]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.hub import serving_hub
from support.shards import picture, write_tar
from support.stores import serving

ROWS, WORKERS = 64, 2

# Each figure is of a fresh process with an empty cache folder. Its time leaves out importing feedline.
CLIENT = f"""
import json, resource, sys, time
import feedline as fl
from feedline import transforms as T

fl.open, fl.Loader
start = time.perf_counter()
dataset = fl.open(sys.argv[1]).map(T.RandomResizedCrop(32))
figures = dict(rows=len(dataset), opened=time.perf_counter() - start)
batches = iter(fl.Loader(dataset, 16, sampler=fl.samplers.Blocks(window=2), seed=0, workers={WORKERS}))
next(batches)
figures.update(first=time.perf_counter() - start, peak=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
if sys.argv[2] == "epoch":
    sum(1 for _ in batches)
print(json.dumps(figures))
"""


def measured(url: str, until: str = "batch") -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache:
        command, settings = [sys.executable, "-c", CLIENT, url, until], os.environ | {"FEEDLINE_CACHE": cache}
        return dict(json.loads(subprocess.check_output(command, env=settings)))


def fill(folder: Path, shards: int, rows: int) -> list[Path]:
    """Links to one shard. A file system allows a file only so many hard ones."""
    image = picture(0, "JPEG", (48, 48))
    files = [file for row in range(rows) for file in ((f"{row}.jpg", image), (f"{row}.cls", b"1"))]
    paths = [folder / f"{number:06}.tar" for number in range(shards)]
    write_tar(paths[0], files)
    for path in paths[1:]:
        os.symlink(paths[0], path)
    return paths


def write_sizes(paths: list[Path], rows: int) -> None:
    paths[0].with_name("sizes.json").write_text(json.dumps({path.name: rows for path in paths}))


def first_batch(folder: Path, shards: int) -> None:
    with serving(folder) as store:
        paths = fill(folder, shards, ROWS)
        write_sizes(paths, ROWS)
        measured(str(paths[0]))  # which compiles the kernels, if need be
        for counts in ("sizes.json", "img2dataset's stats"):
            store.reset()
            figures = measured(f"{store.url}/{{000000..{shards - 1:06}}}.tar")
            fetched = sum(name.endswith(".tar") for name in store.downloads)
            print(
                f"{shards:,} shards with {counts}: first batch in {figures['first']:.1f} s, "
                f"{fetched} shards fetched for {WORKERS} workers, {len(store.requests):,} requests"
            )
            (folder / "sizes.json").unlink(missing_ok=True)
            for path in paths:
                path.with_name(f"{path.stem}_stats.json").write_text(json.dumps({"successes": ROWS}))


def hub_calls(folder: Path, shards: int) -> None:
    with serving_hub(folder) as hub:
        write_sizes(fill(folder / "data", shards, 4), 4)
        measured("hf://datasets/me/set", "epoch")
        print(f"hf://, {shards:,} shards: {hub.api_calls} API calls to open and read an epoch")


def large_manifest(folder: Path, shards: int, rows: int = 10_000) -> None:
    with serving(folder) as store:
        paths = fill(folder, shards, rows)
        entry = {"size": paths[0].stat().st_size, "rows": rows, "files": {"jpg": rows, "cls": rows}}
        manifest = {"version": 1, "shards": [{"name": path.name} | entry for path in paths]}
        (folder / "feedline.manifest").write_text(json.dumps(manifest))
        figures = measured(f"{store.url}/feedline.manifest")
        print(
            f"A manifest of {figures['rows']:,} rows in {shards:,} shards: open in {figures['opened']:.1f} s, "
            f"first batch in {figures['first']:.1f} s, {figures['peak']:.0f} MiB at most"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="a share of the usual numbers of shards")
    scale = parser.parse_args().scale
    for case, shards in ((first_batch, 2_000), (hub_calls, 300), (large_manifest, 100_000)):
        with tempfile.TemporaryDirectory() as folder:
            case(Path(folder), max(round(shards * scale), 10))


if __name__ == "__main__":
    main()
