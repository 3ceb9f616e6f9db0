"""torchvision's datasets as ours, from what they hold in memory, so that rows which a script changed are changed."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar
from xml.etree import ElementTree

import msgspec
import numpy as np
import torch
from PIL import Image

from feedline.batch.annotations import Annotations
from feedline.batch.outlines import starts_of
from feedline.core.spec import Array
from feedline.dataset.dataset import Dataset, dataset_of
from feedline.dataset.decoding import with_decoding
from feedline.formats.coco import shapes
from feedline.formats.coco.document import Annotation
from feedline.formats.images.codecs import Decoding
from feedline.interop.torch.tensors import as_tensor
from feedline.plan.partners import step_with_partners
from feedline.plan.pipeline import Pipeline
from feedline.sources.arrays import from_arrays
from feedline.sources.detection.coco.table import CocoTable
from feedline.sources.folders.sides import side_of
from feedline.sources.folders.table import ImageTable, Names
from feedline.steps.step import Binder
from feedline.switch.forms import NotTranslatedError, is_patched
from feedline.switch.transforms import Translation
from feedline.targets.kinds import Mask, Objects
from feedline.transforms import Decode
from feedline.transforms.containers import bind_all
from feedline.transforms.objects import SanitizeBoundingBoxes

_FOLLOWED_KEYS = {"image_id", "boxes", "labels", "masks"}


class PillowDecode(Decode):
    """`Image.open(file).convert("RGB")`: nothing is turned upright, 16 bits are clipped, and Pillow's settings hold."""

    @property
    def _decoding(self) -> Decoding:
        return Decoding(apply_exif=False, as_pillow=True)


class Same:
    """Equal only for the very same object, which may be too large to compare."""

    def __init__(self, held: Any) -> None:
        self.held = held

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.held is self.held


class Source(ABC):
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
    def opened(self, translation: Translation) -> Dataset:
        """Before its steps."""

    def target(self, sample: Mapping[str, Any], row: int, translation: Translation) -> Any:
        """What stands beside the image in a tuple."""
        return int(sample["label"])

    @property
    def takes_partners(self) -> bool:
        """Whether a sample may be made from other rows too."""
        return False


@dataclass
class Ours(Source):
    dataset: Dataset

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ours) and other.dataset is self.dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def opened(self, translation: Translation) -> Dataset:
        return self.dataset

    @property
    def takes_partners(self) -> bool:
        return step_with_partners(self.dataset._pipeline) is not None


def _labels(given: Any) -> Array:
    if not {*map(type, given := given.tolist() if hasattr(given, "tolist") else given)} <= {int, np.int64}:
        raise NotTranslatedError("its labels are not all whole numbers")
    return np.array(given, np.int64)


def _decoded(table: Any, targets: Mapping[str, Any] | None = None) -> Dataset:
    pipeline = with_decoding(Pipeline(table), "image", PillowDecode())
    return dataset_of(pipeline, call=("torchvision", {}), targets=targets)


def _files(paths: Sequence[Any], labels: Array | None = None) -> ImageTable:
    return ImageTable("image files", os.getcwd(), "", Names(map(os.fspath, paths)), labels)


@dataclass
class _InMemory(Source):
    data: Same
    labels: bytes

    @property
    def has_labels(self) -> bool:
        return True

    @classmethod
    def of(cls, dataset: Any) -> "_InMemory":
        data = dataset.data
        if (
            not isinstance(data, np.ndarray | torch.Tensor)
            or str(data.dtype).removeprefix("torch.") != "uint8"
        ):
            raise NotTranslatedError("its data is not one array of uint8")
        return cls(Same(data), _labels(dataset.targets)[: len(data)].tobytes())

    def __len__(self) -> int:
        return len(self.data.held)

    def opened(self, translation: Translation) -> Dataset:
        images = np.asarray(self.data.held)
        images = images[..., None] if images.ndim == 3 else images
        if images.transpose(0, 3, 1, 2).flags.c_contiguous and translation.is_planar:  # as CIFAR is read
            columns, layout = {"image": images.transpose(0, 3, 1, 2)}, "CHW"
        else:
            columns, layout = {"image": images}, "HWC"
        return from_arrays(columns | {"label": np.frombuffer(self.labels, np.int64)}, layout=layout)  # type: ignore[arg-type]


@dataclass
class _Cifar(_InMemory):
    """Unlike MNIST, it gives a label as it is held, and scripts put arrays and tensors in place of its list."""

    given: Same

    @classmethod
    def of(cls, dataset: Any) -> "_Cifar":
        plain = _InMemory.of(dataset)
        return cls(plain.data, plain.labels, Same(dataset.targets))

    @property
    def has_labels(self) -> bool:
        return str(getattr(self.given.held, "dtype", "int64")).removeprefix("torch.") == "int64"

    def target(self, sample: Mapping[str, Any], row: int, translation: Translation) -> Any:
        return self.given.held[row]


@dataclass
class _Folder(Source):
    samples: list[tuple[str, Any]]

    has_labels = True

    @classmethod
    def of(cls, dataset: Any) -> "_Folder":
        from torchvision import get_image_backend
        from torchvision.datasets import folder

        usual = folder.default_loader, folder.pil_loader
        if dataset.loader not in usual or any(map(is_patched, usual)) or get_image_backend() != "PIL":
            raise NotTranslatedError("it has a loader of your own")
        return cls([*map(tuple, dataset.samples)])

    def __len__(self) -> int:
        return len(self.samples)

    def opened(self, translation: Translation) -> Dataset:
        paths, labels = zip(*self.samples, strict=True)
        return _decoded(_files(paths, _labels(labels))).keep(["image", "label"])


@dataclass
class _Annotated(Source):
    """COCO or VOC. Unless it is wrapped for v2, the target is as the dataset itself reads it."""

    dataset: Same
    paths: list[str]
    entries: list[Any]
    """What leads to each row's target: an id, or a file."""
    keys: frozenset[str] = frozenset()
    """What is wanted of a wrapped one."""

    @property
    def targets(self) -> frozenset[str]:
        return self.keys & {"boxes", "masks"}

    def __len__(self) -> int:
        return len(self.paths)

    def opened(self, translation: Translation) -> Dataset:
        return (self._with_targets(translation) if self.keys else _decoded(_files(self.paths))).keep(
            ["image", *(["objects"] if "boxes" in self.keys else ["mask"] if self.keys else [])]
        )

    def target(self, sample: Mapping[str, Any], row: int, translation: Translation) -> Any:
        return self._moved(sample, row, translation) if self.keys else self._stored(self.entries[row])

    @abstractmethod
    def _stored(self, entry: Any) -> Any: ...

    @abstractmethod
    def _with_targets(self, translation: Translation) -> Dataset: ...

    @abstractmethod
    def _moved(self, sample: Mapping[str, Any], row: int, translation: Translation) -> Any: ...


class _VocMasks(_Annotated):
    @classmethod
    def of(cls, dataset: Any) -> "_VocMasks":
        return cls(Same(dataset), [*dataset.images], [*dataset.targets])

    def _stored(self, entry: Any) -> Any:
        return Image.open(entry)

    def _with_targets(self, translation: Translation) -> Dataset:
        masks = [*map(os.fspath, self.entries)]
        return _decoded(_files(self.paths)).with_columns(mask=masks).with_targets(mask=Mask(fill=0))

    def _moved(self, sample: Mapping[str, Any], row: int, translation: Translation) -> Any:
        return _as_mask(sample["mask"][None], translation)


class _Boxes(_Annotated):
    _box_dtype: ClassVar[torch.dtype]

    @abstractmethod
    def _objects(self, entry: Any) -> list[dict[str, Any]]:
        """As COCO has them."""

    def _with_targets(self, translation: Translation) -> Dataset:
        rows = [*map(self._objects, self.entries)]
        found = [each for row in rows for each in row]
        boxes = np.array([each["bbox"] for each in found], np.float32).reshape(-1, 4)
        is_sanitized = any(
            isinstance(inner.op, SanitizeBoundingBoxes)
            for step in bind_all(translation.steps, Binder())
            for inner in step.within()
        )
        if (boxes[:, 2:] <= 0).any() and not is_sanitized:
            raise NotTranslatedError("it has boxes of no area. End its transforms with SanitizeBoundingBoxes")
        boxes[:, 2:] += boxes[:, :2]
        fields: dict[str, Array] = {
            "boxes": boxes,
            "labels": np.array([each["category_id"] for each in found], np.int64),
        }
        objects = Annotations(starts_of([*map(len, rows)]), fields, np.zeros((len(rows), 2), np.int64))
        masks = None
        if "masks" in self.keys:
            parsed = msgspec.json.decode(msgspec.json.encode(found), type=list[Annotation])
            masks = shapes.masks_of(parsed, objects.owners, objects.sizes)
            objects = replace(objects, outlines=masks.polygons)
        images = side_of("images", [*map(os.path.abspath, self.paths)])
        table = CocoTable("annotated files", images, objects, np.arange(len(rows)), masks, {})
        self._is_empty = [not row for row in rows]
        return _decoded(table, {"objects": Objects("xyxy")})

    def _moved(self, sample: Mapping[str, Any], row: int, translation: Translation) -> Any:
        from torchvision import tv_tensors

        if self._is_empty[row] and "image_id" in self.keys:
            return {"image_id": self.entries[row]}
        objects, size = sample["objects"], sample["size"]
        boxes = as_tensor(objects["boxes"]).to(self._box_dtype)
        if not translation.is_pure:
            boxes = tv_tensors.BoundingBoxes(boxes, format=sample["box_format"], canvas_size=size)
        target = {"image_id": self.entries[row], "boxes": boxes}
        if "masks" in objects:
            target["masks"] = _as_mask(objects["masks"], translation)
        target["labels"] = as_tensor(objects["labels"])
        return {key: value for key, value in target.items() if key in self.keys}


class _Coco(_Boxes):
    _box_dtype = torch.float32

    @classmethod
    def of(cls, dataset: Any) -> "_Coco":
        folder, images = os.path.join(dataset.root, ""), dataset.coco.imgs
        names = (images[each]["file_name"] for each in dataset.ids)
        return cls(
            Same(dataset), [name if os.path.isabs(name) else folder + name for name in names], [*dataset.ids]
        )

    def _stored(self, entry: Any) -> Any:
        return self.dataset.held._load_target(entry)

    _objects = _stored


class _VocBoxes(_Boxes):
    _box_dtype = torch.int64

    @classmethod
    def of(cls, dataset: Any) -> "_VocBoxes":
        return cls(Same(dataset), [*dataset.images], [*dataset.targets])

    def _stored(self, entry: Any) -> Any:
        return self.dataset.held.parse_voc_xml(ElementTree.parse(entry).getroot())

    def _objects(self, entry: Any) -> list[dict[str, Any]]:
        from torchvision.tv_tensors._dataset_wrapper import VOC_DETECTION_CATEGORY_TO_IDX

        found = []
        for each in self._stored(entry)["annotation"]["object"]:
            x1, y1, x2, y2 = (int(each["bndbox"][side]) for side in ("xmin", "ymin", "xmax", "ymax"))
            found.append(
                {
                    "bbox": [x1, y1, x2 - x1, y2 - y1],
                    "category_id": VOC_DETECTION_CATEGORY_TO_IDX[each["name"]],
                }
            )
        return found


def _as_mask(pixels: Array, translation: Translation) -> torch.Tensor:
    from torchvision import tv_tensors

    mask = as_tensor(pixels).to(translation.mask_dtype or as_tensor(pixels).dtype)
    return mask if translation.is_pure else mask.as_subclass(tv_tensors.Mask)


CLASSIFYING: Mapping[str, Callable[[Any], Source]] = {
    "DatasetFolder": _Folder.of,
    "CIFAR10": _Cifar.of,
    "MNIST": _InMemory.of,
}
KINDS: Mapping[str, Callable[[Any], Source]] = {
    **CLASSIFYING,
    "CocoDetection": _Coco.of,
    "VOCDetection": _VocBoxes.of,
    "VOCSegmentation": _VocMasks.of,
}
_DEFAULT_KEYS = {
    "CocoDetection": {"image_id", "boxes", "labels"},
    "VOCDetection": {"boxes", "labels"},
    "VOCSegmentation": {"masks"},
}


def wrapped(kind: str, dataset: Any, keys: Collection[str] | None) -> Source:
    """As `wrap_dataset_for_transforms_v2` gives it."""
    if not isinstance(source := KINDS[kind](dataset), _Annotated):
        raise NotTranslatedError("it is wrapped for v2, which a dataset of classes does not need")
    if keys is not None and (keys == "all" or not {"boxes"} <= {*keys} <= _FOLLOWED_KEYS):
        raise NotTranslatedError(f"its target_keys must have boxes, and be among {sorted(_FOLLOWED_KEYS)}")
    return replace(source, keys=frozenset(keys or _DEFAULT_KEYS[kind]))
