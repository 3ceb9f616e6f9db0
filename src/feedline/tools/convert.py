"""What `feedline convert` writes for a source, with the names and fields of MindSpore's converter if it has one."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from feedline.batch.column import Column, group_by_spec, merge_columns
from feedline.batch.context import BatchContext
from feedline.core.errors import DataError, format_list, renumber_errors
from feedline.core.spec import Spec
from feedline.engine.columns import is_source_decoding
from feedline.engine.dataset import Dataset
from feedline.engine.pipeline import Pipeline
from feedline.engine.source import Options, Reader, Source, load_columns
from feedline.engine.wrappers import Wrapper
from feedline.io import encoders
from feedline.ops.image import as_hwc
from feedline.ops.resizing import Resize
from feedline.ops.targets import Mask
from feedline.sources.shards.mindrecord import MindRecordTable, flatten_targets
from feedline.tools.data import DataArgument
from feedline.tools.write_mindrecord import Export

Encoding: TypeAlias = Literal["png", "jpeg", "raw"]
Size: TypeAlias = int | tuple[int, int]
_Conversion: TypeAlias = Literal["unchanged", "png", "jpeg", "mask png", "int32", "file name", "row number"]
_Fields: TypeAlias = dict[str, tuple[str, _Conversion]]
"""For each field to write, the column that it comes from and how that is converted."""

_CIFAR_LABELS = {
    "CIFAR-10": {"label": "label"},
    "CIFAR-100": {"fine_label": "label", "coarse_label": "coarse_label"},
}
_MNIST_FORMATS = "MNIST", "Fashion-MNIST"
_PHOTO_FORMATS = "image folder", "image folder with metadata", "table"
_FORMATS_WITH_PATHS = "mask folder", "VOC", "COCO", "YOLO"
_CONVERTED_SPECS = {
    **dict.fromkeys(("png", "jpeg", "mask png"), Spec(bytes)),
    "int32": Spec(np.int32),
    "row number": Spec(np.int64),
}


def plan_exports(
    data: DataArgument, name: str, split: str | None, size: Size | None, encoding: Encoding | None
) -> list[Export]:
    """Return what to write for one split or, by default, for every split, each in files of its own."""
    data_format, split_names = data.survey(split)
    present = [*filter(None, split_names.values())]
    if data_format in (*_CIFAR_LABELS, *_MNIST_FORMATS):
        splits = ["train", "test"] if split == "all" else present or ["train"]
        return [
            _export_classic(data_format, name, split, data.open(split), size, encoding or "png")
            for split in splits
        ]
    if split or not present:
        return [_export(data_format, name, data.open(split), size, encoding)]
    names = {split: name if split == "train" else f"{name}_{split}" for split in present}
    return [_export(data_format, names[split], data.open(split), size, encoding) for split in present]


def _export(
    data_format: str, name: str, dataset: Dataset, size: Size | None, encoding: Encoding | None
) -> Export:
    pipeline, conversions = _prepare_images(dataset, size, encoding)
    if data_format in _PHOTO_FORMATS:
        return _export_photos(name, pipeline, conversions["image"], dataset.classes)
    table = pipeline.source
    description = table.description if isinstance(table, MindRecordTable) else Export.description
    masks = {column: pipeline.columns[column] for column in conversions if conversions[column] == "mask png"}
    pipeline, notes = flatten_targets(pipeline, dataset._image_targets, masks)
    fields: _Fields = {column: (column, conversions.get(column, "unchanged")) for column in pipeline.columns}
    if data_format in _FORMATS_WITH_PATHS:
        fields["path"] = "path", "file name"
    source = _Converted(pipeline, fields)
    return Export(
        name, source, dataset.classes, description, targets=notes, category_ids=dataset.category_ids
    )


def _export_classic(
    data_format: str, name: str, split: str, dataset: Dataset, size: Size | None, encoding: Encoding
) -> Export:
    """Lay out a split of CIFAR or MNIST as MindSpore's converters do."""
    pipeline, conversions = _prepare_images(dataset, size, encoding)
    fields: _Fields
    if data_format in _MNIST_FORMATS:
        name, description = f"{name}_{split}.mindrecord", "mnist_schema"
        fields = {"label": ("label", "unchanged")}
    else:
        name, description = name if split == "train" else f"{name}_test", f"img_{split}"
        fields = {"id": ("label", "row number")}
        fields |= {field: (column, "unchanged") for field, column in _CIFAR_LABELS[data_format].items()}
    fields["data"] = "image", conversions["image"]
    return Export(name, _Converted(pipeline, fields), dataset.classes, description)


def _export_photos(
    name: str, pipeline: Pipeline, conversion: _Conversion, classes: Sequence[str] | None
) -> Export:
    """Lay out a folder of photos as MindSpore's converter for ImageNet does."""
    fields: _Fields = {"image": ("image", conversion)}
    if classes is not None and "label" in pipeline.columns:
        fields["label"] = "label", "int32"
    fields["file_name"] = "path", "file name"
    fields |= {
        column: (column, "unchanged") for column in pipeline.columns if column not in (*fields, "path")
    }
    return Export(name, _Converted(pipeline, fields), classes, "imagenet_schema")


def _prepare_images(
    dataset: Dataset, size: Size | None, encoding: Encoding | None
) -> tuple[Pipeline, dict[str, _Conversion]]:
    """Return the columns to store, and the conversion of each image and mask. Files are decoded only if need be."""
    pipeline, targets = dataset._pipeline, dataset._image_targets
    # For each slot of pixels that the source decodes, the slot of the files.
    encoded = {
        node.outputs[0]: node.inputs[0] for node in pipeline.nodes if is_source_decoding(node.steps[0])
    }
    slots = {}
    for name, slot in pipeline.slots.items():
        stored = encoded.get(slot, slot)
        if isinstance(pipeline.source, MindRecordTable) and isinstance(stored, str) and name not in targets:
            name = stored  # its fields keep their names
        slots[name] = stored if size is None and encoding is None else slot
    pipeline = Pipeline(pipeline.source, pipeline.nodes, slots)
    conversions: dict[str, _Conversion] = {}
    for name, spec in pipeline.columns.items():
        if name == "image" or (_is_encodable(spec) and name not in targets):
            chosen = encoding or ("png" if slots[name] in encoded else "raw")
            conversions[name] = "unchanged" if chosen == "raw" else chosen
    if size or encoding:
        if not conversions or not all(_is_encodable(pipeline.columns[name]) for name in conversions):
            raise DataError(
                f"--resize and --encode need images of uint8 pixels, but the source is {dataset!r}"
            )
        if len(conversions) > 1:
            raise DataError(
                f"{format_list(conversions)} would all be treated as photos, which ruins a mask. Leave out "
                "--resize and --encode, or map each column as it needs and use fl.write_mindrecord"
            )
        dataset = Dataset(pipeline, dataset._class_names, (), dataset._step_counts, targets)
        if size:
            (image,) = conversions
            dataset = dataset.map(Resize(size), image)
        dataset._check_can_deliver(dataset.columns)
        pipeline = dataset._pipeline
    for name, spec in pipeline.columns.items():
        is_mask = name in targets and isinstance(targets[name].target, Mask)
        if is_mask and encoding != "raw" and spec.dtype in (np.uint8, np.uint16) and len(spec.shape) == 2:
            conversions[name] = "mask png"
    return pipeline, conversions


def _is_encodable(spec: Spec) -> bool:
    return spec.dtype == np.uint8 and spec.layout is not None


class _Converted(Wrapper):
    """A source whose columns are the fields to write."""

    def __init__(self, source: Source, fields: _Fields) -> None:
        super().__init__(source)
        self._fields = fields
        self.columns = {
            name: _CONVERTED_SPECS.get(conversion, source.columns[column])
            for name, (column, conversion) in fields.items()
        }

    def reader(self, names: Sequence[str], options: Options) -> Reader:
        fields = {name: self._fields[name] for name in names}
        columns = [*dict.fromkeys(column for column, _ in fields.values())]
        return _ConvertedReader(self.source.reader(columns, options), fields)


@dataclass(frozen=True)
class _ConvertedReader:
    inner: Reader
    fields: Mapping[str, tuple[str, _Conversion]]

    def __call__(self, context: BatchContext) -> dict[str, Column]:
        columns = load_columns(self.inner, context)
        with context.error_context():
            return {
                name: _convert(columns[column], conversion, context)
                for name, (column, conversion) in self.fields.items()
            }

    def explain(self) -> list[str]:
        return self.inner.explain()


def _convert(column: Column, conversion: _Conversion, context: BatchContext) -> Column:
    values: Any = column.values
    match conversion:
        case "unchanged":
            return column
        case "row number":
            return Column(context.indices)
        case "mask png":
            return Column([*map(encoders.encode_mask, values)])
        case "int32":
            return Column(values.astype(np.int32))
        case "file name":  # which need not be UTF-8, as the field must
            return Column([os.fsencode(name).decode(errors="backslashreplace") for name in values])
    encode = encoders.encode_pngs if conversion == "png" else encoders.encode_jpegs
    parts = []
    for rows, (spec,), (images,) in group_by_spec([column]):
        rows = np.arange(len(column)) if rows is None else rows
        with renumber_errors(rows):
            parts.append((rows, Column(encode(as_hwc(images, spec)))))
    return merge_columns(parts, context.buffers)
