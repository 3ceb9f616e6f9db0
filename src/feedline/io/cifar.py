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
_IMAGE_BYTES = 3 * 32 * 32
_BATCH_LABEL = re.compile(rb"training batch \d+ of (\d{1,3})")
_MAX_META_BYTES = 1 << 20


class Label(NamedTuple):
    column: str
    key: str
    """Its key in a pickled batch."""
    classes: int


class Variant(NamedTuple):
    """What tells CIFAR-10 and CIFAR-100 apart."""

    title: str
    labels: tuple[Label, ...]
    """The labels in the order of their bytes, which come before a binary record's pixels."""
    names_key: str
    classes: tuple[str, ...]

    @property
    def record_bytes(self) -> int:
        return len(self.labels) + _IMAGE_BYTES


CIFAR10 = Variant("CIFAR-10", (Label("label", "labels", 10),), "label_names", CLASSES)
CIFAR100 = Variant(
    "CIFAR-100",
    (Label("coarse_label", "coarse_labels", 20), Label("label", "fine_labels", 100)),
    "fine_label_names",
    tuple(_FINE_CLASSES.split()),
)


class Batch(NamedTuple):
    """The images and labels of one batch file."""

    planes: Array
    """uint8, N x 3 x 32 x 32: a read-only view of the bytes that were parsed."""
    labels: dict[str, Array]
    batches: int = 0
    """The number of batches in its split, where it says so."""


def detect_variant(content: Bytes) -> Variant | None:
    """Return the variant that a batch file seems to be of, if any."""
    if pickle.is_pickle(content):
        try:
            keys = _load_fields(content)
        except DataError:
            return None
        return next((variant for variant in (CIFAR100, CIFAR10) if variant.labels[-1].key in keys), None)
    return next((variant for variant in (CIFAR10, CIFAR100) if _has_records(content, variant)), None)


def parse_batch(content: Bytes, variant: Variant) -> Batch:
    """Parse a binary or pickled batch, and check its labels."""
    refuse_failed_download(content)
    pixels, columns = (_parse_pickled if pickle.is_pickle(content) else _parse_binary)(content, variant)
    labels = {}
    for (column, _, count), values in zip(variant.labels, columns, strict=True):
        if len(wrong := np.flatnonzero((values < 0) | (values >= count))):
            _refuse_other_variant(variant, detect_variant(content))
            kind = column.replace("_", " ")
            raise DataError(
                f"record {wrong[0]} has {kind} {values[wrong[0]]}, "
                f"but {variant.title}'s {kind}s are 0 to {count - 1}"
            )
        labels[column] = values.astype(np.int64)
    planes = pixels.reshape(-1, 3, 32, 32)
    planes.flags.writeable = False
    if pickle.is_pickle(content) and (stated := _BATCH_LABEL.search(content[:256] + content[-256:])):
        return Batch(planes, labels, int(stated[1]))
    is_official = variant == CIFAR10 and len(planes) == 10_000
    return Batch(planes, labels, 5 if is_official else 0)


def parse_classes(content: Bytes, variant: Variant) -> list[str]:
    """Parse the class names in a meta file, text or pickled."""
    refuse_failed_download(content)
    if len(content) > _MAX_META_BYTES:
        raise DataError(f"it is too large for a list of class names: {len(content):,} bytes")
    if pickle.is_pickle(content):
        (names,) = _require_fields(content, variant, variant.names_key)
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
    if not len(content) or len(content) % variant.record_bytes:
        return False
    labels = np.frombuffer(content, np.uint8).reshape(-1, variant.record_bytes)[:1000, : len(variant.labels)]
    return bool((labels < [label.classes for label in variant.labels]).all())


def _refuse_other_variant(wanted: Variant, actual: Variant | None) -> None:
    if actual and actual != wanted:
        raise DataError(f"it is a {actual.title} file, not {wanted.title}")


def _parse_binary(content: Bytes, variant: Variant) -> tuple[Array, list[Array]]:
    count, remainder = divmod(len(content), variant.record_bytes)
    if not remainder:
        records = np.frombuffer(content, np.uint8).reshape(count, variant.record_bytes)
        return records[:, -_IMAGE_BYTES:], list(records[:, :-_IMAGE_BYTES].T)
    _refuse_other_variant(variant, detect_variant(content))
    if content[:2] in (b"(d", b"}q"):
        raise DataError("it is a pickle of protocol 0 or 1. Save it with protocol 2 or later")
    raise DataError(
        f"it is truncated, or is not a {variant.title} batch: {len(content):,} bytes make {count:,} records "
        f"of {variant.record_bytes:,} with {remainder:,} left over. Download or copy it again"
    )


def _parse_pickled(content: Bytes, variant: Variant) -> tuple[Array, list[Array]]:
    keys = [label.key for label in variant.labels]
    pixels, *columns = _require_fields(content, variant, "data", *keys)
    if not isinstance(pixels, np.ndarray) or pixels.dtype != np.uint8 or pixels.shape[1:] != (_IMAGE_BYTES,):
        raise DataError(
            f"its 'data' must be a uint8 array of shape (N, {_IMAGE_BYTES}), not {_describe(pixels)}"
        )
    return pixels, [
        _require_labels(key, labels, len(pixels)) for key, labels in zip(keys, columns, strict=True)
    ]


def _require_labels(key: str, labels: object, count: int) -> Array:
    if isinstance(labels, list | tuple) and all(
        type(label) is int and abs(label) < 2**63 for label in labels
    ):
        labels = np.array(labels, np.int64)
    if not isinstance(labels, np.ndarray) or labels.dtype.kind not in "iu" or labels.ndim != 1:
        raise DataError(f"its {key!r} must be one integer for each image, not {_describe(labels)}")
    if len(labels) != count:
        raise DataError(f"it has {count:,} images but {len(labels):,} {key}")
    return labels


def _require_fields(content: Bytes, variant: Variant, *keys: str) -> list[Any]:
    fields = _load_fields(content)
    if missing := [key for key in keys if key not in fields]:
        for candidate in (CIFAR100, CIFAR10):
            if fields.keys() & {candidate.labels[-1].key, candidate.names_key}:
                _refuse_other_variant(variant, candidate)
        raise DataError(f"the pickle lacks {format_list(missing)}. Its keys are {format_list(fields)}")
    return [fields[key] for key in keys]


def _load_fields(content: Bytes) -> dict[str, Any]:
    """Load a pickled dict whose keys may be bytes or str."""
    value = pickle.loads(content)
    if not isinstance(value, dict):
        raise DataError(f"the pickle holds {_describe(value)}, where CIFAR has a dict")
    return {pickle.as_text(key): field for key, field in value.items() if not isinstance(key, int)}


def _describe(value: object) -> str:
    """Describe a value without `repr`, which shared references can make endless."""
    if isinstance(value, np.ndarray):
        return f"a {value.dtype} array of shape {value.shape}"
    return f"a value of type {type(value).__name__}"
