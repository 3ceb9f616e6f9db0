"""What the tests of MindRecord share."""

import json

import numpy as np
from support import ROOT, assert_same

import feedline as fl
from feedline import transforms as T

FIXTURES = ROOT / "tests/sources/mindrecord_fixtures"
"""Written by MindSpore 2.10, with their rows in expected.json. Their .db files are left out."""
CLASSES = ["zebra", "ant", "h\u00e9ron"]


def every_kind(rows=5):
    """A column of each kind that a dataset can have. No generator is used, so the values stay the same."""
    n = np.arange(rows)

    def filled(dtype, *shape, start=0):
        return (np.arange(start, start + np.prod(shape, dtype=int)) * 37 % 251).astype(dtype).reshape(shape)

    columns = {
        "image": filled(np.uint8, rows, 5, 7, 3),
        "label": n % 3,
        "photo": [filled(np.uint8, 2 + row % 3, 3 + row % 2, 3) for row in n],
        "photo_shape": n.astype(np.uint8),
        "flag": n % 2 == 0,
        "mask": filled(int, rows, 3, 2) % 2 == 0,
        "half": (n / 3).astype(np.float16),
        "brain": filled(np.float32, rows, 2),
        "single": np.resize(np.array([0.1, np.nan, -np.inf, 1e30, -0.0], np.float32), rows),
        "double": n / 7,
        "huge": np.uint64(2**64 - 1) - n.astype(np.uint64),
        "huge list": np.uint64(2**63) + filled(np.uint64, rows, 2),
        "shorts": -100 * filled(np.int16, rows, 3),
        "tokens": [np.array([-129, 128, 2**15, -(2**31) - 1, 2**63 - 1][: row % 6], np.int64) for row in n],
        "boxes": [filled(np.float32, row % 3, 4, start=row) for row in n],
        "grid": [filled(np.int32, row % 3, 1 + row % 2) for row in n],
        "nothing": np.zeros((rows, 0), np.float32),
        "wave": (n * 1j).astype(np.complex64),
        "1/caption": ["\u4e16'\"; --" * (row % 4) for row in n],
        "words": [np.array(["a", "b" * (1 + row % 3)]) for row in n],
        "content": [bytes(row % 3) for row in n],
    }
    return fl.from_arrays(columns, classes=CLASSES).map(T.TypeCast("bfloat16"), "brain")


def assert_same_rows(actual, expected):
    assert list(actual.columns.items()) == list(expected.columns.items())
    assert actual.classes == expected.classes
    assert_same(list(actual), list(expected))


def header_of(path):
    content = path.read_bytes()
    return json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])


def edit_header(path, edit):
    header = header_of(path)
    edit(header)
    text = json.dumps(header).encode()
    with path.open("r+b") as file:
        file.write(len(text).to_bytes(8, "little") + text)


def numbered(rows, start=0, size=3):
    ids = np.arange(start, start + rows)
    return fl.from_arrays({"id": ids, "data": [bytes([n % 256]) * (size + n % 5) for n in ids.tolist()]})


def ids(dataset):
    return dataset.keep("id").arrays()["id"].tolist()
