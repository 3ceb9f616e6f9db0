"""Time and peak memory of `load_cifar10` at full size, beside torchvision's `CIFAR10`.

    python benchmarks/load_cifar.py DATA [--rounds N]

DATA is any CIFAR-10. Its records are repeated to 60,000, in both forms, in a temporary folder. Every load
runs in a new process, in turn, and is timed after the imports.
"""

import argparse
import pickle
import statistics
import tempfile
from pathlib import Path

import numpy as np
from fresh_process import measure

import feedline as fl

NAMES = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
RECORDS = 10_000
DATA_BYTES = len(NAMES) * RECORDS * 3072

FEEDLINE = "from feedline import load_cifar10"
# torchvision checks every file's md5 whenever it loads. It does here too, against these files' sums.
TORCHVISION = """
from torchvision.datasets import CIFAR10
from torchvision.datasets.utils import calculate_md5
md5 = lambda name: calculate_md5(f"{root}/cifar-10-batches-py/{name}")
for entry in CIFAR10.train_list + CIFAR10.test_list:
    entry[1] = md5(entry[0])
CIFAR10.meta["md5"] = md5("batches.meta")
"""
CONTENDERS = {
    "torchvision": (TORCHVISION, "CIFAR10(root, train=True), CIFAR10(root, train=False)"),
    "feedline, binary": (FEEDLINE, "load_cifar10(root + '/cifar-10-batches-bin')"),
    "feedline, pickles": (FEEDLINE, "load_cifar10(root + '/cifar-10-batches-py')"),
}


def write_full_size(source: str, root: Path) -> None:
    dataset = fl.cifar10(source)
    real = dataset.arrays()
    binary, pickled = root / "cifar-10-batches-bin", root / "cifar-10-batches-py"
    binary.mkdir()
    pickled.mkdir()
    for number, name in enumerate(NAMES):
        rows = np.arange(number * RECORDS, (number + 1) * RECORDS) % len(dataset)
        pixels, labels = real["image"][rows].transpose(0, 3, 1, 2).reshape(RECORDS, -1), real["label"][rows]
        np.column_stack([labels.astype(np.uint8), pixels]).tofile(binary / f"{name}.bin")
        batch = {"labels": labels.tolist(), "data": pixels, "filenames": [f"image_{row}.png" for row in rows]}
        # Protocol 3 stores pixels as raw bytes, as Python 2 did in the official files.
        (pickled / name).write_bytes(pickle.dumps(batch, 3))
    (pickled / "batches.meta").write_bytes(pickle.dumps({"label_names": dataset.classes}, 3))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        write_full_size(arguments.data, Path(root))
        rounds = [
            {name: measure(*code, root) for name, code in CONTENDERS.items()} for _ in range(arguments.rounds)
        ]
    medians = {name: statistics.median(each[name][0] for each in rounds) for name in CONTENDERS}
    print(f"{'':20}{'median s':>10}{'/ torchvision':>16}{'peak / data':>14}")
    for name, seconds in medians.items():
        peak = max(each[name][1] for each in rounds) / DATA_BYTES
        print(f"{name:20}{seconds:10.3f}{seconds / medians['torchvision']:16.2f}{peak:14.2f}")


if __name__ == "__main__":
    main()
