"""CIFAR's batch and meta files, binary or pickled. Errors give the cause; the caller names the file."""

import re
from typing import Any, NamedTuple

import numpy as np

from feedline.core.errors import DataError, format_list
from feedline.core.spec import Array
from feedline.io import pickle
from feedline.io.mapping import Bytes
from feedline.io.sniff import refuse_failed_download

CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
_FINE_CLASSES = """
    apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle bowl boy bridge bus butterfly
    camel can castle caterpillar cattle chair chimpanzee clock cloud cockroach couch crab crocodile cup
    dinosaur dolphin elephant flatfish forest fox girl hamster house kangaroo keyboard lamp lawn_mower
    leopard lion lizard lobster man maple_tree motorcycle mountain mouse mushroom oak_tree orange orchid
    otter palm_tree pear pickup_truck pine_tree plain plate poppy porcupine possum rabbit raccoon ray
    road rocket rose sea seal shark shrew skunk skyscraper snail snake spider squirrel streetcar
    sunflower sweet_pepper table tank telephone television tiger tractor train trout tulip turtle
    wardrobe whale willow_tree wolf woman worm
"""
PIXELS = 3 * 32 * 32
_BATCH_LABEL = re.compile(rb"training batch \d+ of (\d{1,3})")
_LARGEST_META = 1 << 20


class Label(NamedTuple):
    column: str
    key: str
    """In a pickle."""
    classes: int


class Variant(NamedTuple):
    title: str
    labels: tuple[Label, ...]
    """In the order of their bytes, which come before a binary record's pixels."""
    names_key: str
    classes: tuple[str, ...]

    @property
    def record(self) -> int:
        return len(self.labels) + PIXELS


CIFAR10 = Variant("CIFAR-10", (Label("label", "labels", 10),), "label_names", CLASSES)
CIFAR100 = Variant(
    "CIFAR-100",
    (Label("coarse_label", "coarse_labels", 20), Label("label", "fine_labels", 100)),
    "fine_label_names",
    tuple(_FINE_CLASSES.split()),
)


class Batch(NamedTuple):
    planes: Array
    """uint8, N x 3 x 32 x 32: a read-only view of the bytes that were parsed."""
    labels: dict[str, Array]
    batches: int = 0
    """The count of the batches in its split, where it says so."""


def variant_of(content: Bytes) -> Variant | None:
    """Whose batch this seems to be."""
    if pickle.is_pickle(content):
        try:
            keys = _fields(content)
        except DataError:
            return None
        return next((each for each in (CIFAR100, CIFAR10) if each.labels[-1].key in keys), None)
    return next((each for each in (CIFAR10, CIFAR100) if _has_records(content, each)), None)


def parse_batch(content: Bytes, variant: Variant) -> Batch:
    refuse_failed_download(content)
    pixels, columns = (_unpickled if pickle.is_pickle(content) else _records)(content, variant)
    labels = {}
    for (column, _, count), values in zip(variant.labels, columns, strict=True):
        if len(wrong := np.flatnonzero((values < 0) | (values >= count))):
            _refuse_other(variant, variant_of(content))
            kind = column.replace("_", " ")
            raise DataError(
                f"record {wrong[0]} has {kind} {values[wrong[0]]}, "
                f"but {variant.title}'s {kind}s are 0 to {count - 1}"
            )
        labels[column] = values.astype(np.int64)
    planes = pixels.reshape(-1, 3, 32, 32)
    planes.flags.writeable = False
    said = _BATCH_LABEL.search(content[:256] + content[-256:])
    is_official = variant == CIFAR10 and len(planes) == 10_000
    return Batch(planes, labels, int(said[1]) if said and pickle.is_pickle(content) else 5 * is_official)


def parse_classes(content: Bytes, variant: Variant) -> list[str]:
    refuse_failed_download(content)
    if len(content) > _LARGEST_META:
        raise DataError(f"it is too large for a list of class names: {len(content):,} bytes")
    if pickle.is_pickle(content):
        (names,) = _values(content, variant, variant.names_key)
        if not isinstance(names, list | tuple):
            raise DataError(f"its {variant.names_key!r} is not a list")
    else:
        lines = content[:].decode("utf-8-sig", errors="replace").splitlines()
        names = [line.strip() for line in lines if line.strip()]
    if not 1 <= len(names) <= len(variant.classes):
        raise DataError(
            f"it names {len(names)} classes, but {variant.title} has {len(variant.classes)}. "
            f"Remove it to use the usual names"
        )
    return [pickle.as_text(name) for name in names]


def _has_records(content: Bytes, variant: Variant) -> bool:
    if not len(content) or len(content) % variant.record:
        return False
    labels = np.frombuffer(content, np.uint8).reshape(-1, variant.record)[:1000, : len(variant.labels)]
    return bool((labels < [label.classes for label in variant.labels]).all())


def _refuse_other(wanted: Variant, found: Variant | None) -> None:
    if found and found != wanted:
        raise DataError(f"it is a {found.title} file, not {wanted.title}")


def _records(content: Bytes, variant: Variant) -> tuple[Array, list[Array]]:
    whole, spare = divmod(len(content), variant.record)
    if not spare:
        records = np.frombuffer(content, np.uint8).reshape(whole, variant.record)
        return records[:, -PIXELS:], list(records[:, :-PIXELS].T)
    _refuse_other(variant, variant_of(content))
    if content[:2] in (b"(d", b"}q"):
        raise DataError("it is a pickle of protocol 0 or 1. Save it with protocol 2 or later")
    raise DataError(
        f"it is truncated, or is not a {variant.title} batch: {len(content):,} bytes make {whole:,} records "
        f"of {variant.record:,} with {spare:,} left over. Download or copy it again"
    )


def _unpickled(content: Bytes, variant: Variant) -> tuple[Array, list[Array]]:
    keys = [label.key for label in variant.labels]
    pixels, *columns = _values(content, variant, "data", *keys)
    if not isinstance(pixels, np.ndarray) or pixels.dtype != np.uint8 or pixels.shape[1:] != (PIXELS,):
        raise DataError(f"its 'data' must be a uint8 array of shape (N, {PIXELS}), not {_described(pixels)}")
    return pixels, [_integers(key, labels, len(pixels)) for key, labels in zip(keys, columns, strict=True)]


def _integers(key: str, labels: object, count: int) -> Array:
    if isinstance(labels, list | tuple) and all(type(each) is int and abs(each) < 2**63 for each in labels):
        labels = np.array(labels, np.int64)
    if not isinstance(labels, np.ndarray) or labels.dtype.kind not in "iu" or labels.ndim != 1:
        raise DataError(f"its {key!r} must be one integer for each image, not {_described(labels)}")
    if len(labels) != count:
        raise DataError(f"it has {count:,} images but {len(labels):,} {key}")
    return labels


def _values(content: Bytes, variant: Variant, *keys: str) -> list[Any]:
    fields = _fields(content)
    if missing := [key for key in keys if key not in fields]:
        for other in (CIFAR100, CIFAR10):
            if fields.keys() & {other.labels[-1].key, other.names_key}:
                _refuse_other(variant, other)
        raise DataError(f"the pickle lacks {format_list(missing)}. Its keys are {format_list(fields)}")
    return [fields[key] for key in keys]


def _fields(content: Bytes) -> dict[str, Any]:
    """A pickled dict whose keys may be bytes or str."""
    value = pickle.loads(content)
    if not isinstance(value, dict):
        raise DataError(f"the pickle holds {_described(value)}, where CIFAR has a dict")
    return {pickle.as_text(key): field for key, field in value.items() if not isinstance(key, int)}


def _described(value: object) -> str:
    """Never `repr`, which shared references can make endless."""
    if isinstance(value, np.ndarray):
        return f"a {value.dtype} array of shape {value.shape}"
    return f"a value of type {type(value).__name__}"
