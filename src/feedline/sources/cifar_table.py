"""What CIFAR-10 and CIFAR-100 share once their files are found."""

from functools import partial
from pathlib import Path

import numpy as np

from feedline.core.errors import DataError
from feedline.formats import idx, pickle
from feedline.formats.cifar import CIFAR10, Batch, Variant, parse_batch, parse_classes, variant_of
from feedline.formats.memory import mapped
from feedline.sources import cifar_files
from feedline.sources.cifar_files import Found, Naming
from feedline.sources.files import SPLITS, existing
from feedline.sources.named import Loaded


def load(names: Naming, path: Path, split: str) -> Loaded:
    found = cifar_files.find(existing(path, names.title), names, SPLITS[split])
    splits, classes = read(found, names.variant)
    files = [file for each in found.batches.values() for file in each]
    batches = [batch for each in splits.values() for batch in each]
    return Loaded(
        title=f"{names.title} {files[0].path.name if files[0].path == path else split}",
        images=[batch.planes.transpose(0, 2, 3, 1) for batch in batches],
        labels={
            label.column: np.concatenate([batch.labels[label.column] for batch in batches])
            for label in reversed(names.variant.labels)
        },
        classes=classes,
        origins=[str(file.path) for file in files],
        versions=[file.version for file in files],
        stamps=[file.stamp for file in files],
    )


def read(found: Found, variant: Variant) -> tuple[dict[str, list[Batch]], list[str]]:
    """Each split's batches, and the classes."""
    meta, parse = found.meta, partial(parse_batch, variant=variant)
    splits = {split: [file.parse(parse) for file in files] for split, files in found.batches.items()}
    if not meta:
        return splits, list(variant.classes)
    classes = meta.parse(partial(parse_classes, variant=variant))
    for split, files in found.batches.items():
        for file, batch in zip(files, splits[split], strict=True):
            if (label := batch.labels["label"].max(initial=0)) >= len(classes):
                raise DataError(
                    f"{file.path} has label {label}, but {meta.path} names only {len(classes)} classes."
                )
    return splits, classes


def recognises(names: Naming, path: Path) -> bool:
    if path.is_file():
        if idx.is_idx(path):  # gzipped, it would pass for a damaged archive
            return False
        content = mapped(path)
        if variant := variant_of(content):
            return variant == names.variant
        # A damaged batch is claimed, so that the damage is reported.
        if names.variant == CIFAR10 and (pickle.is_pickle(content) or names.split_of(path)):
            return True
    return cifar_files.is_in(path, names)
