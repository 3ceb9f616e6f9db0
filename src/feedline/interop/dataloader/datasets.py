"""Recognising torchvision's datasets and their transforms."""

import functools
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any, ClassVar, Self
from xml.etree import ElementTree

import msgspec
import numpy as np
import torch
from PIL import Image

from feedline.batch.objects import Annotations, counts_to_starts
from feedline.batch.tensors import as_tensor
from feedline.core.spec import Array
from feedline.engine.columns import add_decoding
from feedline.engine.dataset import Dataset, make_dataset
from feedline.engine.pipeline import Pipeline
from feedline.engine.wrappers import find_mix_group_step
from feedline.interop.torchvision_ops import (
    NotTranslatedError,
    Translation,
    flatten_steps,
    get_callable_name,
    is_patched,
    translate_step,
)
from feedline.io import coco
from feedline.io.coco import Annotation
from feedline.io.codecs import DecodeOptions
from feedline.ops.containers import bind_all
from feedline.ops.conversion import PILToTensor, ToDtype, ToImage, ToPureTensor, ToTensor
from feedline.ops.decoding import Decode
from feedline.ops.objects import SanitizeBoundingBoxes
from feedline.ops.python import Lambda
from feedline.ops.step import KeyAllocator, Operation
from feedline.ops.targets import Mask, Objects
from feedline.ops.torchvision_adapter import Form
from feedline.sources.detection.coco import CocoTable
from feedline.sources.folders.pairing import make_file_list
from feedline.sources.folders.table import ImageTable, StringArray
from feedline.sources.memory import from_arrays

_FOLLOWED_KEYS = {"image_id", "boxes", "labels", "masks"}
_DEFAULT_KEYS = {
    "CocoDetection": {"image_id", "boxes", "labels"},
    "VOCDetection": {"boxes", "labels"},
    "VOCSegmentation": {"masks"},
}

_BOX_TOLERANCE = 1e-3  # pixels
_ENCODER = msgspec.msgpack.Encoder(enc_hook=lambda array: array.tolist())

SAMPLE_METHODS = "__getitem__", "__getitems__", "__len__", "_load_image", "_load_target", "parse_voc_xml"


class PillowDecode(Decode):
    """`Image.open(file).convert("RGB")`: nothing is turned upright, 16 bits are clipped, and Pillow's settings hold."""

    @property
    def _decoding(self) -> DecodeOptions:
        return DecodeOptions(apply_exif=False, as_pillow=True)


class _ByIdentity:
    """Wraps an object that may be too large to compare, so that it is compared by identity."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.value is self.value


class Source(ABC):
    """A recognised dataset, without its transforms. Two are equal if they hold the same samples."""

    @property
    def has_labels(self) -> bool:
        """Whether the target is the column `label`, as torch would stack it."""
        return False

    @property
    def targets(self) -> frozenset[str]:
        return frozenset()

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def open(self, translation: Translation) -> Dataset:
        """Return it as a feedline Dataset, before any of the translated steps."""

    def make_target(self, sample: Mapping[str, Any], row: int, translation: Translation) -> Any:
        """Return the second item of a sample's tuple, as the user's dataset would give it."""
        return int(sample["label"])

    @property
    def mixes_rows(self) -> bool:
        """Whether a sample may be made from other rows too."""
        return False

    def is_current(self, rows: Array) -> bool:
        """Return whether the user's dataset still holds in these rows what it did."""
        return True

    def list_unfusable(self) -> Array:
        """Return the rows that would not be torchvision's if they were fused. It must have been opened."""
        return np.empty(0, np.int64)


def has_items(values: Any, rows: Array, expected: list[Any]) -> bool:
    """Return whether a list, array or tensor has the expected items in these rows."""
    if isinstance(values, np.ndarray | torch.Tensor):
        return bool(np.asarray(values)[rows].tolist() == expected)
    return [*map(values.__getitem__, rows.tolist())] == expected


@dataclass
class FeedlineSource(Source):
    dataset: Dataset

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FeedlineSource) and other.dataset is self.dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def open(self, translation: Translation) -> Dataset:
        return self.dataset

    @property
    def mixes_rows(self) -> bool:
        return find_mix_group_step(self.dataset._pipeline) is not None


def _parse_labels(labels: Any) -> Array:
    labels = labels.tolist() if hasattr(labels, "tolist") else labels
    if not {*map(type, labels)} <= {int, np.int64}:
        raise NotTranslatedError("its labels are not all whole numbers")
    return np.array(labels, np.int64)


def _make_decoded_dataset(table: Any, targets: Mapping[str, Any] | None = None) -> Dataset:
    pipeline = add_decoding(Pipeline(table), "image", PillowDecode())
    return make_dataset(pipeline, call=("torchvision", {}), targets=targets)


def _make_file_table(paths: Sequence[Any], labels: Array | None = None) -> ImageTable:
    return ImageTable("image files", os.getcwd(), "", StringArray(map(os.fspath, paths)), labels)


@dataclass
class _InMemory(Source):
    data: _ByIdentity
    labels: bytes
    stored_labels: _ByIdentity

    @property
    def has_labels(self) -> bool:
        return True

    @classmethod
    def from_dataset(cls, dataset: Any) -> Self:
        data = dataset.data
        if (
            not isinstance(data, np.ndarray | torch.Tensor)
            or str(data.dtype).removeprefix("torch.") != "uint8"
        ):
            raise NotTranslatedError("its data is not one array of uint8")
        return cls(
            _ByIdentity(data),
            _parse_labels(dataset.targets)[: len(data)].tobytes(),
            _ByIdentity(dataset.targets),
        )

    def __len__(self) -> int:
        return len(self.data.value)

    def is_current(self, rows: Array) -> bool:
        return has_items(self.stored_labels.value, rows, np.frombuffer(self.labels, np.int64)[rows].tolist())

    def open(self, translation: Translation) -> Dataset:
        images = np.asarray(self.data.value)
        images = images[..., None] if images.ndim == 3 else images
        if images.transpose(0, 3, 1, 2).flags.c_contiguous and translation.is_planar:  # as CIFAR is read
            columns, layout = {"image": images.transpose(0, 3, 1, 2)}, "CHW"
        else:
            columns, layout = {"image": images}, "HWC"
        return from_arrays(columns | {"label": np.frombuffer(self.labels, np.int64)}, layout=layout)  # type: ignore[arg-type]


@dataclass
class _Cifar(_InMemory):
    """CIFAR. Unlike MNIST it gives labels as they are stored, and scripts replace its list by an array or tensor."""

    @property
    def has_labels(self) -> bool:
        return str(getattr(self.stored_labels.value, "dtype", "int64")).removeprefix("torch.") == "int64"

    def make_target(self, sample: Mapping[str, Any], row: int, translation: Translation) -> Any:
        return self.stored_labels.value[row]


@dataclass
class _Folder(Source):
    samples: list[tuple[str, Any]]
    stored_samples: _ByIdentity

    has_labels = True

    @classmethod
    def from_dataset(cls, dataset: Any) -> "_Folder":
        from torchvision import get_image_backend
        from torchvision.datasets import folder

        usual = folder.default_loader, folder.pil_loader
        if dataset.loader not in usual or any(map(is_patched, usual)) or get_image_backend() != "PIL":
            raise NotTranslatedError("it has a loader of your own")
        return cls([*map(tuple, dataset.samples)], _ByIdentity(dataset.samples))

    def __len__(self) -> int:
        return len(self.samples)

    def is_current(self, rows: Array) -> bool:
        return all(tuple(self.stored_samples.value[row]) == self.samples[row] for row in rows.tolist())

    def open(self, translation: Translation) -> Dataset:
        paths, labels = zip(*self.samples, strict=True)
        return _make_decoded_dataset(_make_file_table(paths, _parse_labels(labels))).keep(["image", "label"])


@dataclass
class _Annotated(Source):
    """COCO or VOC. Unless it is wrapped for v2, the target is as the dataset itself reads it."""

    dataset: _ByIdentity
    paths: list[str]
    entries: list[Any]
    """The id or file from which each row's target is read."""
    keys: frozenset[str] = frozenset()
    """The `target_keys`, if it is wrapped for v2."""

    @property
    def targets(self) -> frozenset[str]:
        return self.keys & {"boxes", "masks"}

    def __len__(self) -> int:
        return len(self.paths)

    @classmethod
    def from_dataset(cls, dataset: Any) -> Self:
        paths, entries = cls._read_rows(dataset, range(len(dataset)))
        return cls(_ByIdentity(dataset), paths, entries)

    @staticmethod
    def _read_rows(dataset: Any, rows: Sequence[int]) -> tuple[list[str], list[Any]]:
        """Return the paths and entries that the dataset now has in some rows. This is for VOC."""
        return [dataset.images[row] for row in rows], [dataset.targets[row] for row in rows]

    def is_current(self, rows: Array) -> bool:
        paths, entries = self._read_rows(self.dataset.value, rows.tolist())
        return has_items(self.paths, rows, paths) and has_items(self.entries, rows, entries)

    def open(self, translation: Translation) -> Dataset:
        if not self.keys:
            return _make_decoded_dataset(_make_file_table(self.paths)).keep(["image"])
        return self._open_with_targets(translation).keep(
            ["image", "objects" if "boxes" in self.keys else "mask"]
        )

    def make_target(self, sample: Mapping[str, Any], row: int, translation: Translation) -> Any:
        return (
            self._convert_target(sample, row, translation)
            if self.keys
            else self._read_target(self.entries[row])
        )

    @abstractmethod
    def _read_target(self, entry: Any) -> Any: ...

    @abstractmethod
    def _open_with_targets(self, translation: Translation) -> Dataset: ...

    @abstractmethod
    def _convert_target(self, sample: Mapping[str, Any], row: int, translation: Translation) -> Any: ...


class _VocMasks(_Annotated):
    def _read_target(self, entry: Any) -> Any:
        return Image.open(entry)

    def _open_with_targets(self, translation: Translation) -> Dataset:
        masks = [*map(os.fspath, self.entries)]
        return (
            _make_decoded_dataset(_make_file_table(self.paths))
            .with_columns(mask=masks)
            .with_targets(mask=Mask(fill=0))
        )

    def _convert_target(self, sample: Mapping[str, Any], row: int, translation: Translation) -> Any:
        return _to_mask(sample["mask"][None], translation)


class _Boxes(_Annotated):
    _box_dtype: ClassVar[torch.dtype]
    _digests: Sequence[int] = ()
    """Of each row's objects, when they were read."""
    _unfusable = np.empty(0, np.int64)

    def is_current(self, rows: Array) -> bool:
        return super().is_current(rows) and all(
            self._digest(self._read_objects(self.entries[row])) == self._digests[row]
            for row in (rows.tolist() if self._digests else ())
        )

    def list_unfusable(self) -> Array:
        return self._unfusable

    def _digest(self, objects: list[dict[str, Any]]) -> int:
        names = ["bbox", "category_id", *["segmentation"] * ("masks" in self.keys)]
        return hash(_ENCODER.encode([[annotation.get(name) for name in names] for annotation in objects]))

    @abstractmethod
    def _read_size(self, entry: Any) -> tuple[float, float]:
        """Return the width and height that the annotations give for an image, or zeros."""

    @abstractmethod
    def _read_objects(self, entry: Any) -> list[dict[str, Any]]:
        """Return an entry's objects as COCO's annotation dicts."""

    def _open_with_targets(self, translation: Translation) -> Dataset:
        rows = [*map(self._read_objects, self.entries)]
        annotations = [annotation for row in rows for annotation in row]
        boxes = np.array([annotation["bbox"] for annotation in annotations], np.float32).reshape(-1, 4)
        is_sanitized = any(
            isinstance(inner.op, SanitizeBoundingBoxes)
            for step in bind_all(translation.steps, KeyAllocator())
            for inner in step.iter_steps()
        )
        is_empty = (boxes[:, 2:] <= 0).any(axis=1)
        boxes[:, 2:] += boxes[:, :2]
        fields: dict[str, Array] = {
            "boxes": boxes,
            "labels": np.array([annotation["category_id"] for annotation in annotations], np.int64),
        }
        objects = Annotations(counts_to_starts([*map(len, rows)]), fields, np.zeros((len(rows), 2), np.int64))
        # Our boxes are clipped, and the empty ones dropped, as they are read. torchvision's wait for a step.
        limits = np.array([*map(self._read_size, self.entries)], np.float32)[objects.owners] + _BOX_TOLERANCE
        overshoots = ((boxes[:, :2] < -_BOX_TOLERANCE) | (boxes[:, 2:] > limits)).any(axis=1)
        self._unfusable = np.unique(objects.owners[overshoots | (is_empty & (not is_sanitized))])
        self._digests = [*map(self._digest, rows)]
        masks = None
        if "masks" in self.keys:
            parsed = msgspec.json.decode(msgspec.json.encode(annotations), type=list[Annotation])
            masks = coco.parse_masks(parsed, objects.owners, objects.sizes)
            objects = replace(objects, polygons=masks.polygons)
        images = make_file_list("images", [*map(os.path.abspath, self.paths)])
        table = CocoTable("annotated files", images, objects, np.arange(len(rows)), masks, {})
        self._is_empty = [not row for row in rows]
        return _make_decoded_dataset(table, {"objects": Objects("xyxy")})

    def _convert_target(self, sample: Mapping[str, Any], row: int, translation: Translation) -> Any:
        from torchvision import tv_tensors

        if self._is_empty[row] and "image_id" in self.keys:
            return {"image_id": self.entries[row]}
        objects, size = sample["objects"], sample["size"]
        boxes = as_tensor(objects["boxes"]).to(self._box_dtype)
        if not translation.is_pure:
            boxes = tv_tensors.BoundingBoxes(boxes, format=sample["box_format"], canvas_size=size)
        target = {"image_id": self.entries[row], "boxes": boxes}
        if "masks" in objects:
            target["masks"] = _to_mask(objects["masks"], translation)
        target["labels"] = as_tensor(objects["labels"])
        return {key: value for key, value in target.items() if key in self.keys}


class _Coco(_Boxes):
    _box_dtype = torch.float32

    @staticmethod
    def _read_rows(dataset: Any, rows: Sequence[int]) -> tuple[list[str], list[Any]]:
        folder, ids = os.path.join(dataset.root, ""), [dataset.ids[row] for row in rows]
        names = (dataset.coco.imgs[image_id]["file_name"] for image_id in ids)
        return [name if os.path.isabs(name) else folder + name for name in names], ids

    def _read_size(self, entry: Any) -> tuple[float, float]:
        image = self.dataset.value.coco.imgs[entry]
        return image.get("width", 0), image.get("height", 0)

    def _read_target(self, entry: Any) -> Any:
        return self.dataset.value._load_target(entry)

    _read_objects = _read_target


class _VocBoxes(_Boxes):
    _box_dtype = torch.int64

    def _read_target(self, entry: Any) -> Any:
        return self.dataset.value.parse_voc_xml(ElementTree.parse(entry).getroot())

    def _read_size(self, entry: Any) -> tuple[float, float]:
        size = self._read_target(entry)["annotation"].get("size", {})
        return float(size.get("width", 0)), float(size.get("height", 0))

    def _read_objects(self, entry: Any) -> list[dict[str, Any]]:
        from torchvision.tv_tensors._dataset_wrapper import VOC_DETECTION_CATEGORY_TO_IDX

        annotations = []
        for element in self._read_target(entry)["annotation"]["object"]:
            x1, y1, x2, y2 = (int(element["bndbox"][side]) for side in ("xmin", "ymin", "xmax", "ymax"))
            annotations.append(
                {
                    "bbox": [x1, y1, x2 - x1, y2 - y1],
                    "category_id": VOC_DETECTION_CATEGORY_TO_IDX[element["name"]],
                }
            )
        return annotations


def _to_mask(pixels: Array, translation: Translation) -> torch.Tensor:
    from torchvision import tv_tensors

    mask = as_tensor(pixels).to(translation.mask_dtype or as_tensor(pixels).dtype)
    return mask if translation.is_pure else mask.as_subclass(tv_tensors.Mask)


_CLASSIFICATION_SOURCES: Mapping[str, Callable[[Any], Source]] = {
    "DatasetFolder": _Folder.from_dataset,
    "CIFAR10": _Cifar.from_dataset,
    "MNIST": _InMemory.from_dataset,
}
_SOURCES: Mapping[str, Callable[[Any], Source]] = {
    **_CLASSIFICATION_SOURCES,
    "CocoDetection": _Coco.from_dataset,
    "VOCDetection": _VocBoxes.from_dataset,
    "VOCSegmentation": _VocMasks.from_dataset,
}


def _recognize_wrapped(kind: str, dataset: Any, keys: Collection[str] | None) -> Source:
    """Return the source of a dataset that `wrap_dataset_for_transforms_v2` has wrapped."""
    if not isinstance(source := _SOURCES[kind](dataset), _Annotated):
        raise NotTranslatedError("it is wrapped for v2, which a dataset of classes does not need")
    if keys is not None and (keys == "all" or not {"boxes"} <= {*keys} <= _FOLLOWED_KEYS):
        raise NotTranslatedError(f"its target_keys must have boxes, and be among {sorted(_FOLLOWED_KEYS)}")
    return replace(source, keys=frozenset(keys or _DEFAULT_KEYS[kind]))


@dataclass(frozen=True)
class Part:
    """A dataset that holds no other. Two are equal if they would give the same samples."""

    source: Source
    translation: Translation = field(default_factory=Translation)

    @property
    def may_have_twin(self) -> bool:
        """Whether it crops files at random, so that a second loader may be meant to crop their masks alike."""
        return isinstance(self.source, _Folder) and any(step.random for step in self.translation.steps)


def is_plain(dataset: object, kind: type) -> bool:
    """Whether a dataset is of this class, or of a subclass that overrides nothing that makes a sample."""
    return isinstance(dataset, kind) and not any(_find_overrides(dataset, kind))


def _find_overrides(dataset: object, kind: type) -> Iterator[str]:
    for name in SAMPLE_METHODS:
        method = getattr(type(dataset), name, None)
        if (
            method is not getattr(kind, name, None)
            or name in vars(dataset)
            or (method and is_patched(method))
        ):
            yield name


def recognize(outer: Any) -> Part:
    """Return a dataset that holds no other as a part, or raise `NotTranslatedError`."""
    if isinstance(outer, Dataset):
        return Part(FeedlineSource(outer))
    wrapping = sys.modules.get("torchvision.tv_tensors._dataset_wrapper")
    is_wrapped = wrapping is not None and isinstance(outer, wrapping.VisionDatasetTVTensorWrapper)
    dataset = outer._dataset if is_wrapped else outer
    known = sys.modules.get("torchvision.datasets")
    kind = next((name for name in _SOURCES if known and isinstance(dataset, getattr(known, name))), None)
    if kind is None:
        raise NotTranslatedError(f"{type(outer).__name__} is not one of the datasets that feedline knows")
    if method := next(_find_overrides(dataset, getattr(known, kind)), None):
        raise NotTranslatedError(f"{type(dataset).__name__} overrides {method}")
    if is_wrapped:
        return _translate_with_targets(
            _recognize_wrapped(kind, dataset, outer._target_keys), outer.transforms
        )
    holder = dataset if kind in _CLASSIFICATION_SOURCES or dataset.transforms is None else dataset.transforms
    if holder is not dataset and type(holder).__name__ != "StandardTransform":
        raise NotTranslatedError("its transforms take the target too, as the file has it")
    if holder is dataset and kind not in _CLASSIFICATION_SOURCES:  # which reads only `transforms`
        raise NotTranslatedError("it gives Pillow images")
    if holder.target_transform is not None:
        raise NotTranslatedError("it has a target_transform")
    translation = _translate_image_transform(holder.transform)
    return Part(_SOURCES[kind](dataset), translation)


def _translate_image_transform(transform: Any) -> Translation:
    if isinstance(transform, Operation):
        return _wrap_feedline_transform(transform)
    return _finish(functools.reduce(translate_step, flatten_steps(transform), Translation(is_strict=True)))


def _finish(translation: Translation) -> Translation:
    if translation.form is Form.PIL:  # whose `info` would be lost
        raise NotTranslatedError("it gives Pillow images")
    return translation.finish_layout()


def _translate_with_targets(source: Source, transforms: Any) -> Part:
    if isinstance(transforms, Operation):
        return Part(source, replace(_wrap_feedline_transform(transforms), targets=source.targets))
    if get_callable_name(transforms) == "StandardTransform":
        raise NotTranslatedError(
            "it is wrapped for v2, but has transform or target_transform and not transforms"
        )
    translation = Translation(targets=source.targets, is_strict=True)
    for step in flatten_steps(transforms):
        if getattr(step, "labels_getter", "default") != "default":
            raise NotTranslatedError(f"{get_callable_name(step)}: it has a labels_getter of your own")
        translation = translate_step(translation, step)
    if "boxes" in translation.targets and translation.keeps_empty_boxes:
        raise NotTranslatedError("it keeps boxes that a crop has emptied. End it with SanitizeBoundingBoxes")
    is_random = any(step.random for step in translation.steps)
    if (
        "masks" in translation.targets
        and not is_random
        and (translation.resizes or "boxes" in translation.targets)
    ):
        raise NotTranslatedError("its masks would differ from torchvision's along their edges")
    return Part(source, _finish(translation))


def _wrap_feedline_transform(transform: Operation) -> Translation:
    """Wrap one of feedline's own transforms, so that its samples have the types that a direct call gives."""
    if Lambda in (kinds := {*map(type, _walk_steps(transform))}):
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


def _walk_steps(value: object) -> Iterator[Operation]:
    """Yield the steps in a value, and those that they hold at any depth."""
    if isinstance(value, Operation):
        yield value
        value = [getattr(value, argument.name) for argument in fields(value)] if is_dataclass(value) else []
    if isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _walk_steps(item)
