"""Recognising the datasets inside a user's. This is done before every epoch, as scripts swap transforms and labels."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from feedline.core.spec import Array
from feedline.dataset.dataset import Dataset
from feedline.steps.step import Operation
from feedline.switch import sources
from feedline.switch.forms import Form, NotTranslatedError, is_patched, name_of
from feedline.switch.transforms import Translation, in_sequence, translated
from feedline.transforms import Lambda, PILToTensor, ToDtype, ToImage, ToPureTensor, ToTensor

_READING = "__getitem__", "__getitems__", "__len__", "_load_image", "_load_target", "parse_voc_xml"


@dataclass(frozen=True)
class Part:
    """A dataset that holds no other. Two are equal if they would give the same samples."""

    source: sources.Source
    translation: Translation = field(default_factory=Translation)
    rest: tuple[Callable[[Any], Any], ...] = ()
    """The steps from the first that has no equal."""
    reason: str | None = None
    target_transform: Callable[[Any], Any] | None = None


def parts_of(dataset: Any) -> tuple[list[Part], Array]:
    """And for each index, its row among all of theirs."""
    if _reads_as(dataset, Subset):
        parts, rows = parts_of(dataset.dataset)
        indices = np.asarray(dataset.indices) if len(dataset.indices) else np.empty(0, np.int64)
        if indices.dtype.kind not in "iu" or indices.ndim != 1 or not np.all(abs(indices + 0.5) < len(rows)):
            raise NotTranslatedError("a Subset has indices that are not rows of its dataset")
        if any(part.source.takes_partners for part in parts):
            raise ValueError(
                "A step such as Mosaic takes partners from all rows, so those that the Subset leaves out would leak "
                "in. Choose the rows before map"
            )
        return parts, rows[indices]
    if _reads_as(dataset, ConcatDataset):
        parts, ranges = [], []
        for own, rows in map(parts_of, dataset.datasets):
            ranges.append(rows + sum(len(each.source) for each in parts))
            parts += own
        return parts, np.concatenate(ranges)
    part = Part(sources.Ours(dataset)) if isinstance(dataset, Dataset) else _of_torchvision(dataset)
    return [part], np.arange(len(dataset))


def holds_rows_out(batch_sampler: Any, length: int) -> bool:
    """Whether some of a dataset's rows can never come, as far as the sampler shows without being run."""
    sampler = batch_sampler
    while hasattr(sampler, "sampler"):
        sampler = sampler.sampler
    if hasattr(sampler, "weights"):
        return int(np.count_nonzero(sampler.weights)) < length
    if isinstance(indices := getattr(sampler, "indices", sampler), Sequence | np.ndarray | torch.Tensor):
        return len(np.unique(np.hstack([[], *indices]))) < length
    if (source := getattr(sampler, "data_source", getattr(sampler, "dataset", None))) is not None:
        return len(source) < length
    is_of_indices = sampler is not batch_sampler and isinstance(sampler, Sized)
    return is_of_indices and len(sampler) * getattr(sampler, "num_replicas", 1) < length


def _reads_as(dataset: object, kind: type) -> bool:
    """A subclass will do, if it overrides nothing that makes a sample."""
    return isinstance(dataset, kind) and not any(_overridden(dataset, kind))


def _overridden(dataset: object, kind: type) -> Iterator[str]:
    for name in _READING:
        method = getattr(type(dataset), name, None)
        if (
            method is not getattr(kind, name, None)
            or name in vars(dataset)
            or (method and is_patched(method))
        ):
            yield name


def _of_torchvision(given: Any) -> Part:
    wrapping = sys.modules.get("torchvision.tv_tensors._dataset_wrapper")
    is_wrapped = wrapping is not None and isinstance(given, wrapping.VisionDatasetTVTensorWrapper)
    dataset, known = given._dataset if is_wrapped else given, sys.modules.get("torchvision.datasets")
    kind = next((name for name in sources.KINDS if known and isinstance(dataset, getattr(known, name))), None)
    if kind is None:
        raise NotTranslatedError(f"{type(given).__name__} is not one of the datasets that feedline knows")
    if method := next(_overridden(dataset, getattr(known, kind)), None):
        raise NotTranslatedError(f"{type(dataset).__name__} overrides {method}")
    if is_wrapped:
        return _with_targets(sources.wrapped(kind, dataset, given._target_keys), given.transforms)
    holder = dataset if kind in sources.CLASSIFYING or dataset.transforms is None else dataset.transforms
    if holder is not dataset and type(holder).__name__ != "StandardTransform":
        raise NotTranslatedError("its transforms take the target too, as the file has it")
    if holder is dataset and kind not in sources.CLASSIFYING:  # which reads only `transforms`
        return _of_image(sources.KINDS[kind](dataset), None)
    return replace(
        _of_image(sources.KINDS[kind](dataset), holder.transform), target_transform=holder.target_transform
    )


def _of_image(source: sources.Source, transform: Any) -> Part:
    """What comes before the first unknown step is still worth fusing. Decoding alone is not: it would drop the
    image's `info`, which `exif_transpose` reads."""
    if isinstance(transform, Operation):
        return Part(source, _of_ours(transform))
    so_far, steps = Translation(), [*in_sequence(transform)]
    for number, step in enumerate(steps):
        try:
            so_far = translated(so_far, step)
        except NotTranslatedError as error:
            if not so_far.steps and so_far.form is Form.PIL:
                raise
            return Part(source, so_far.laid_out(), tuple(steps[number:]), str(error))
    return Part(source, so_far.laid_out())


def _with_targets(source: sources.Source, transforms: Any) -> Part:
    if isinstance(transforms, Operation):
        return Part(source, replace(_of_ours(transforms), targets=source.targets))
    if name_of(transforms) == "StandardTransform":
        raise NotTranslatedError(
            "it is wrapped for v2, but has transform or target_transform and not transforms"
        )
    so_far = Translation(targets=source.targets)
    for step in in_sequence(transforms):
        if getattr(step, "labels_getter", "default") != "default":
            raise NotTranslatedError(f"{name_of(step)}: it has a labels_getter of your own")
        so_far = translated(so_far, step)
    if "boxes" in so_far.targets and so_far.keeps_empty_boxes:
        raise NotTranslatedError("it keeps boxes that a crop has emptied. End it with SanitizeBoundingBoxes")
    is_random = any(step.random for step in so_far.steps)
    if "masks" in so_far.targets and not is_random and (so_far.resizes or "boxes" in so_far.targets):
        raise NotTranslatedError("its masks would differ from torchvision's along their edges")
    return Part(source, so_far.laid_out())


def _of_ours(transform: Operation) -> Translation:
    """As after `from feedline import transforms as v2`. Its samples have the types that a direct call gives."""
    if Lambda in (kinds := {*map(type, _within(transform))}):
        raise NotTranslatedError(
            "its steps include a function, which would be given arrays if they were fused"
        )
    is_pure = ToPureTensor in kinds
    if ToImage in kinds and not is_pure:
        form = Form.IMAGE
    else:
        form = Form.TENSOR if kinds & {ToDtype, ToPureTensor} else Form.ARRAY
    is_planar = bool(kinds & {PILToTensor, ToImage, ToTensor})
    return Translation((transform,), form, torch.float32, is_planar=is_planar, is_pure=is_pure)


def _within(value: object) -> Iterator[Operation]:
    """A step, and those that it holds at any depth."""
    if isinstance(value, Operation):
        yield value
        value = [getattr(value, each.name) for each in fields(value)] if is_dataclass(value) else []
    if isinstance(value, list | tuple | Mapping):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _within(each)
