"""MindRecord against MindSpore: converting CIFAR-10, a shuffled read of undecoded rows, and opening.

    FEEDLINE_MINDSPORE_PYTHON=/path/to/python python benchmarks/records.py ../shared/data/cifar-10-batches-bin

Each measurement is a process of its own, and rounds alternate between the two. Importing either library is
left out of the times, but all that feedline loads at first use is counted.
"""

import argparse
import json
import os
import pickle
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

BATCH_SIZE = 256


def convert_feedline(source, target):
    from feedline.tools.cli.prepare import convert

    began = time.perf_counter()
    convert(source, target)
    return time.perf_counter() - began


def convert_mindspore(source, target):
    from mindspore.mindrecord import Cifar10ToMR

    converter = Cifar10ToMR(source, target)  # which imports OpenCV
    began = time.perf_counter()
    converter.transform()
    return time.perf_counter() - began


def read_feedline(path):
    import feedline as fl

    loader = fl.Loader(fl.mindrecord(path), BATCH_SIZE, shuffle=True, seed=0)
    return second_epoch(lambda: sum(len(batch["data"]) for batch in loader), len(loader.dataset))


def read_mindspore(path):
    """Rows of several lengths cannot be batched as they are, so they come one at a time."""
    import mindspore.dataset as ds

    rows = ds.MindDataset(path, shuffle=True, num_parallel_workers=len(os.sched_getaffinity(0)))
    count = rows.get_dataset_size()
    epochs = rows.create_tuple_iterator(num_epochs=2, output_numpy=True, do_copy=False)
    return second_epoch(lambda: sum(row[-1].size for row in epochs), count)


def second_epoch(epoch, rows):
    epoch()
    began = time.perf_counter()
    assert epoch() == rows
    return time.perf_counter() - began


def open_feedline(path, rows):
    import feedline as fl

    began = time.perf_counter()
    assert len(fl.mindrecord(path)) == int(rows)
    return time.perf_counter() - began


def first_row_feedline(path):
    import feedline as fl

    began = time.perf_counter()
    fl.mindrecord(path)[-1]
    return time.perf_counter() - began


def measured(python, function, *arguments):
    """Seconds, and the peak of resident memory in MB."""
    command = [python, __file__, "--child", function.__name__, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{function.__name__} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def child(name, *arguments):
    seconds = globals()[name](*arguments)
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    print(json.dumps([seconds, int(status["VmHWM"].split()[0]) * 1024 / 1e6]))


def write_pickles(data, folder, rows):
    """Five training batches and a test batch of so many rows each, by repeating those that there are."""
    folder.mkdir()
    for name in [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]:
        records = np.resize(np.fromfile(data / f"{name}.bin", np.uint8), (rows, 3073))
        batch = {b"labels": records[:, 0].tolist(), b"data": records[:, 1:].copy()}
        content = pickle.dumps(batch, protocol=3)
        (folder / name).write_bytes(content.replace(b"numpy._core.", b"numpy.core."))  # as the originals have


def main():
    import feedline as fl

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="a folder of CIFAR-10's binary batches, whole or not")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--scale", type=float, default=1.0, help="below 1 for a trial, at which no target holds"
    )
    arguments = parser.parse_args()
    ours, theirs = sys.executable, os.environ.get("FEEDLINE_MINDSPORE_PYTHON")
    if not theirs:
        parser.error("set FEEDLINE_MINDSPORE_PYTHON to a Python with mindspore and opencv-python-headless")
    rows, many = round(10_000 * arguments.scale), round(1_000_000 * arguments.scale)
    rounds = []
    with tempfile.TemporaryDirectory() as temporary:
        top = Path(temporary)
        write_pickles(arguments.data, top / "cifar", rows)
        columns = {"label": np.arange(many) % 1000, "data": [bytes(100)] * many}
        (million,) = fl.write_mindrecord(fl.from_arrays(columns), top / "million.mindrecord")
        measured(ours, first_row_feedline, million)  # compiles the kernels
        for _ in range(arguments.rounds):
            (out := top / "out").mkdir()
            rounds.append(
                {
                    "their convert": measured(theirs, convert_mindspore, top / "cifar", out / "theirs"),
                    "our convert": measured(ours, convert_feedline, top / "cifar", out / "ours"),
                    "their rows": measured(theirs, read_mindspore, out / "theirs"),
                    "our read": measured(ours, read_feedline, out / "theirs"),
                    "open": measured(ours, open_feedline, million, many),
                    "first row": measured(ours, first_row_feedline, million),
                }
            )
            shutil.rmtree(out)
    report(rounds, rows, many)


def report(rounds, rows, many):
    def seconds(name):
        return statistics.median(each[name][0] for each in rounds)

    def ratio(slow, quick):
        ratios = [each[slow][0] / each[quick][0] for each in rounds]
        return f"{statistics.median(ratios):.1f}x ({min(ratios):.1f} to {max(ratios):.1f})"

    def peak(name):
        return max(each[name][1] for each in rounds)

    print(f"Medians of {len(rounds)} round(s) on {len(os.sched_getaffinity(0))} cores")
    print(
        f"Convert {6 * rows:,} rows: {seconds('our convert'):.2f} s (PNG), Cifar10ToMR "
        f"{seconds('their convert'):.2f} s (JPEG): {ratio('their convert', 'our convert')}, target 2x"
    )
    print(
        f"  peak memory: {peak('our convert'):.0f} MB, target under 500 (theirs {peak('their convert'):.0f})"
    )
    print(
        f"Shuffled read: {5 * rows / seconds('our read'):,.0f} rows/s, MindDataset "
        f"{5 * rows / seconds('their rows'):,.0f}: {ratio('their rows', 'our read')}, target 5x"
    )
    print(f"Open {many:,} rows: {seconds('open'):.2f} s, target under 1 s")
    print(f"  and read the last, which loads Numba: {seconds('first row'):.2f} s")


if __name__ == "__main__":
    child(*sys.argv[2:]) if sys.argv[1:2] == ["--child"] else main()
