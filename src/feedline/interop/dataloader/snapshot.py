"""A user's dataset as it was when it was fused, and a quick way to tell whether it still is.

Scripts change transforms, labels and subsets as they train, and torch shows that in the next batch that it fetches.
"""

import enum
import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from feedline.core.spec import Array
from feedline.interop.dataloader.datasets import (
    SAMPLE_METHODS,
    FeedlineSource,
    Part,
    has_items,
    is_plain,
    recognize,
)
from feedline.interop.torchvision_ops import NotTranslatedError

RowCheck: TypeAlias = Callable[[Array], bool]
"""Says whether some of a dataset's samples are still stored as they were."""

_TRANSFORMS = "transform", "target_transform", "transforms"
_ATTRIBUTES = (
    *(*_TRANSFORMS, *SAMPLE_METHODS, "loader", "root", "samples", "data", "targets", "images", "ids", "coco"),
    *("dataset", "indices", "datasets", "cumulative_sizes", "_dataset"),
)


class Snapshot:
    """The recognised datasets inside a user's, or else `NotTranslatedError`."""

    def __init__(self, dataset: Any) -> None:
        self.parts: list[Part] = []
        self._datasets: list[Any] = []
        self._containers: dict[int, Iterable[Any]] = {}
        """Live views of the transforms' attributes, and of the lists and dicts among them."""
        self._arrays: list[Any] = []
        self._rows, self._check_rows = self._add(dataset)
        if len({isinstance(part.source, FeedlineSource) for part in self.parts}) > 1:
            raise NotTranslatedError("it joins feedline's datasets, which give dicts, with others")
        if not len(self._rows):
            raise NotTranslatedError("it is empty")
        self._settings, self._numbers = self._read_settings(), self._read_numbers()

    def __len__(self) -> int:
        return len(self._rows)

    def find_rows(self, indices: Any) -> Array | None:
        """Return a batch's rows among those of all the parts, or None unless it is a list of valid indices."""
        chosen = self._parse_indices(indices)
        return None if chosen is None else self._rows[chosen]

    def is_current(self, indices: Any) -> bool:
        """Return whether the dataset would still give for a batch what it would have given."""
        settings, chosen = self._read_settings(), self._parse_indices(indices)
        if len(settings) != len(self._settings) or not all(map(operator.is_, settings, self._settings)):
            return False
        try:
            return self._read_numbers() == self._numbers and (chosen is None or self._check_rows(chosen))
        except (LookupError, OSError):  # rows or annotations have been removed
            return False

    def _parse_indices(self, indices: Any) -> Array | None:
        if not isinstance(indices, list | tuple | range | np.ndarray | torch.Tensor):
            return None
        try:
            chosen = np.array(indices.tolist() if isinstance(indices, torch.Tensor) else indices)
        except (TypeError, ValueError):
            return None
        if chosen.dtype.kind not in "iu" or chosen.ndim != 1 or not len(chosen):
            return None
        numbers = chosen.tolist()  # NumPy's own `min` is slow for a few, and gives up the GIL for many
        least, size = min(numbers), len(self._rows)
        if least < -size or max(numbers) >= size:
            return None
        return chosen % size if least < 0 else chosen

    def _read_settings(self) -> list[Any]:
        attributes = (map(vars(dataset).get, _ATTRIBUTES) for dataset in self._datasets)
        return [*itertools.chain(*attributes, *self._containers.values())]

    def _read_numbers(self) -> list[Any]:
        return [torch.get_default_dtype(), *(array.tolist() for array in self._arrays)]

    def _add(self, dataset: Any) -> tuple[Array, RowCheck]:
        """Add a dataset, and return the row for each of its indices."""
        if is_plain(dataset, Subset):
            self._datasets.append(dataset)
            return self._add_subset(dataset)
        if is_plain(dataset, ConcatDataset):
            self._datasets.append(dataset)
            self._containers[id(dataset.datasets)] = dataset.datasets
            return self._add_concat(dataset)
        part, number = recognize(dataset), len(self.parts)
        first = sum(len(other.source) for other in self.parts)
        self.parts.append(part)
        if not isinstance(part.source, FeedlineSource):
            inner = vars(dataset).get("_dataset", dataset)  # of v2's wrapper
            self._datasets += dataset, inner
            for holder, name in itertools.product((dataset, inner), _TRANSFORMS):
                self._watch(vars(holder).get(name))
        parts = self.parts
        return first + np.arange(len(dataset)), lambda chosen: parts[number].source.is_current(chosen)

    def _add_subset(self, subset: Any) -> tuple[Array, RowCheck]:
        known = len(self.parts)
        rows, check = self._add(subset.dataset)
        indices = np.asarray(subset.indices).copy() if len(subset.indices) else np.empty(0, np.int64)
        if indices.dtype.kind not in "iu" or indices.ndim != 1 or not np.all(abs(indices + 0.5) < len(rows)):
            raise NotTranslatedError("a Subset has indices that are not rows of its dataset")
        if any(part.source.mixes_rows for part in self.parts[known:]):
            raise ValueError(
                "A step such as Mosaic takes partners from all rows, so those that the Subset leaves out would leak "
                "in. Choose the rows before map"
            )

        def check_subset(chosen: Array) -> bool:
            inner = indices[chosen].astype(np.int64)
            return has_items(subset.indices, chosen, inner.tolist()) and check(inner % len(rows))

        return rows[indices], check_subset

    def _add_concat(self, concat: Any) -> tuple[Array, RowCheck]:
        ranges, checks = zip(*map(self._add, concat.datasets), strict=True)
        starts = np.cumsum([0, *map(len, ranges)])
        if starts[1:].tolist() != concat.cumulative_sizes:
            raise NotTranslatedError("a ConcatDataset's datasets have changed in length")

        def check_concat(chosen: Array) -> bool:
            owners = np.searchsorted(starts, chosen, side="right") - 1
            return all(checks[owner](chosen[owners == owner] - starts[owner]) for owner in {*owners.tolist()})

        return np.concatenate(ranges), check_concat

    def _watch(self, value: Any) -> None:
        """Watch all that can change in a transform."""
        if isinstance(value, torch.Tensor | np.ndarray):
            self._arrays.append(value)
            return
        if type(value).__module__.startswith(("torchvision.", "timm.", "torch.nn.")) and hasattr(
            value, "__dict__"
        ):
            value = vars(value) if not isinstance(value, enum.Enum) else None
        if isinstance(value, dict | list | tuple) and id(value) not in self._containers:
            self._containers[id(value)] = items = value.values() if isinstance(value, dict) else value
            for item in items:
                self._watch(item)
