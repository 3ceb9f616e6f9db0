"""Contract cases for array operations and containers."""

import numpy as np
from ops.catalogue import Case
from support import noise

from feedline import transforms as T

IMAGES = noise(7, 9, 11, 3)
ROWS = np.arange(35, dtype=np.int32).reshape(7, 5) % 4
LABELS = np.array([0, 3, 1, 1, 2, 4, 0])

CASES = [
    Case(T.Fill(-1), IMAGES),
    Case(T.Fill("none"), ["a", "bb", "ccc"]),
    Case(T.OneHot(5, 0.1), LABELS),
    Case(T.OneHotOp(5), LABELS),
    Case(T.OneHotOp(4, 0.2), ROWS),
    Case(T.Slice(slice(None, None, -2), [0, -1, 3], 1), IMAGES),
    Case(T.Mask(T.Relational.GE, 100, "float32"), IMAGES),
    Case(T.Mask(T.Relational.EQ, b"a"), [b"a", b"a\0", b""]),
    Case(T.PadEnd([12, None, 2], 7), IMAGES),
    Case(T.PadEnd([4], -1), [np.arange(length) for length in (1, 6, 3, 4, 3)]),
    Case(T.Concatenate(0, np.array([9], np.int32)), ROWS),
    Case(T.Concatenate(), (ROWS, ROWS[:, :2])),
    Case(T.Duplicate(), IMAGES),
    Case(T.Unique(), np.array([[3, 1, 3], [2, 2, 5], [0, 7, 7]])),
    Case(T.Compose([T.Duplicate(), T.Concatenate()]), ROWS),
    Case(T.RandomApply([T.RandomCrop((9, 11), padding=2), T.RandomVerticalFlip()], 0.6), IMAGES),
    Case(T.RandomChoice([T.Fill(1), T.Cutout(3), T.RandomHorizontalFlip()], [1, 2, 3]), IMAGES),
    Case(T.RandomOrder([T.Cutout(3), T.RandomHorizontalFlip(), T.Slice(slice(None, None, -1))]), IMAGES),
]
