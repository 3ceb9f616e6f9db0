"""CIFAR-10's batch and meta files, binary or pickled. Errors give the cause; the caller names the file."""

from typing import Any, NamedTuple

import numpy as np

from feedline.core.errors import DataError, listing
from feedline.core.spec import Array
from feedline.formats import pickle
from feedline.formats.memory import Bytes
from feedline.formats.sniff import refuse_failed_download

CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
PIXELS = 3 * 32 * 32
RECORD = 1 + PIXELS
_LARGEST_META = 1 << 20
_IS_CIFAR100 = "it is a CIFAR-100 file, not CIFAR-10"


class Batch(NamedTuple):
    planes: Array
    """uint8, N x 3 x 32 x 32: a read-only view of the bytes that were parsed."""
    labels: Array


def parse_batch(content: Bytes) -> Batch:
    refuse_failed_download(content)
    pixels, labels = _unpickled(content) if pickle.is_pickle(content) else _records(content)
    if len(wrong := np.flatnonzero((labels < 0) | (labels > 9))):
        raise DataError(f"record {wrong[0]} has label {labels[wrong[0]]}, but CIFAR-10's labels are 0 to 9")
    planes = pixels.reshape(-1, 3, 32, 32)
    planes.flags.writeable = False
    return Batch(planes, labels.astype(np.int64))


def parse_classes(content: Bytes) -> list[str]:
    refuse_failed_download(content)
    if len(content) > _LARGEST_META:
        raise DataError(f"it is too large for a list of class names: {len(content):,} bytes")
    if pickle.is_pickle(content):
        (names,) = _fields(content, "label_names")
        if not isinstance(names, list | tuple):
            raise DataError("its 'label_names' is not a list")
    else:
        lines = content[:].decode("utf-8-sig", errors="replace").splitlines()
        names = [line.strip() for line in lines if line.strip()]
    if not 1 <= len(names) <= len(CLASSES):
        raise DataError(
            f"it names {len(names)} classes, but CIFAR-10 has ten. Remove it to use the usual ten"
        )
    return [pickle.as_text(name) for name in names]


def _records(content: Bytes) -> tuple[Array, Array]:
    raw = np.frombuffer(content, np.uint8)
    whole, spare = divmod(len(raw), RECORD)
    if not spare:
        records = raw.reshape(whole, RECORD)
        return records[:, 1:], records[:, 0]
    # CIFAR-100 puts a coarse label before the fine one.
    if len(raw) % (RECORD + 1) == 0 and (raw.reshape(-1, RECORD + 1)[:, :2] < (20, 100)).all():
        raise DataError(_IS_CIFAR100)
    if content[:2] in (b"(d", b"}q"):
        raise DataError("it is a pickle of protocol 0 or 1. Save it with protocol 2 or later")
    raise DataError(
        f"it is truncated, or is not a CIFAR-10 batch: {len(raw):,} bytes make {whole:,} records of "
        f"{RECORD:,} with {spare:,} left over. Download or copy it again"
    )


def _unpickled(content: Bytes) -> tuple[Array, Array]:
    pixels, labels = _fields(content, "data", "labels")
    if not isinstance(pixels, np.ndarray) or pixels.dtype != np.uint8 or pixels.shape[1:] != (PIXELS,):
        raise DataError(f"its 'data' must be a uint8 array of shape (N, {PIXELS}), not {_described(pixels)}")
    if isinstance(labels, list | tuple) and all(type(each) is int and abs(each) < 2**63 for each in labels):
        labels = np.array(labels, np.int64)
    if not isinstance(labels, np.ndarray) or labels.dtype.kind not in "iu" or labels.ndim != 1:
        raise DataError(f"its 'labels' must be one integer for each image, not {_described(labels)}")
    if len(labels) != len(pixels):
        raise DataError(f"it has {len(pixels):,} images but {len(labels):,} labels")
    return pixels, labels


def _fields(content: Bytes, *keys: str) -> list[Any]:
    """Values of a pickled dict whose keys may be bytes or str."""
    value = pickle.loads(content)
    if not isinstance(value, dict):
        raise DataError(f"the pickle holds {_described(value)}, where CIFAR-10 has a dict")
    fields = {pickle.as_text(key): field for key, field in value.items() if not isinstance(key, int)}
    if fields.keys() & {"fine_labels", "coarse_labels", "fine_label_names"}:
        raise DataError(_IS_CIFAR100)
    if missing := [key for key in keys if key not in fields]:
        raise DataError(f"the pickle lacks {listing(missing)}. Its keys are {listing(fields)}")
    return [fields[key] for key in keys]


def _described(value: object) -> str:
    """Never `repr`, which shared references can make endless."""
    if isinstance(value, np.ndarray):
        return f"a {value.dtype} array of shape {value.shape}"
    return f"a value of type {type(value).__name__}"
