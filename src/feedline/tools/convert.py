"""What `feedline convert` writes for a source, with the names and fields of MindSpore's converter if it has one."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from feedline.core.errors import DataError, format_list
from feedline.core.spec import Spec
from feedline.engine.columns import choose_image_column, is_source_decoding
from feedline.engine.dataset import Dataset
from feedline.engine.pipeline import Pipeline
from feedline.ops.resizing import Resize
from feedline.ops.targets import Mask
from feedline.sources.shards.mindrecord import MindRecordTable
from feedline.sources.shards.notes import flatten_targets
from feedline.tools.converted import Conversion, Converted, Fields
from feedline.tools.data import DataArgument
from feedline.tools.export import check_dataset
from feedline.tools.write_mindrecord import Export
from feedline.tools.write_shards import UNSPLIT_NAME, Encoding, NotedRows, prepare_rows

Size: TypeAlias = int | tuple[int, int]

_CIFAR_LABELS = {
    "CIFAR-10": {"label": "label"},
    "CIFAR-100": {"fine_label": "label", "coarse_label": "coarse_label"},
}
_MNIST_FORMATS = "MNIST", "Fashion-MNIST"
_PHOTO_FORMATS = "image folder", "image folder with metadata", "table"
_FORMATS_WITH_PATHS = "mask folder", "VOC", "COCO", "YOLO"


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


def plan_shards(
    data: DataArgument, split: str | None, size: Size | None, encoding: Encoding | None
) -> dict[str, NotedRows]:
    """Return what to write as tars or Parquet, by the start of the files' names."""
    by_name = {}
    for name in data.survey(split)[1].values():
        dataset = data.open(name)
        if size:
            dataset = dataset.map(Resize(size), choose_image_column(dataset.columns))
        check_dataset(dataset)
        by_name[UNSPLIT_NAME if name in (None, "all") else str(name)] = prepare_rows(dataset, encoding)
    return by_name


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
    fields: Fields = {column: (column, conversions.get(column, "unchanged")) for column in pipeline.columns}
    if data_format in _FORMATS_WITH_PATHS:
        fields["path"] = "path", "file name"
    source = Converted(pipeline, fields)
    return Export(
        name, source, dataset.classes, description, targets=notes, category_ids=dataset.category_ids
    )


def _export_classic(
    data_format: str, name: str, split: str, dataset: Dataset, size: Size | None, encoding: Encoding
) -> Export:
    """Lay out a split of CIFAR or MNIST as MindSpore's converters do."""
    pipeline, conversions = _prepare_images(dataset, size, encoding)
    fields: Fields
    if data_format in _MNIST_FORMATS:
        name, description = f"{name}_{split}.mindrecord", "mnist_schema"
        fields = {"label": ("label", "unchanged")}
    else:
        name, description = name if split == "train" else f"{name}_test", f"img_{split}"
        fields = {"id": ("label", "row number")}
        fields |= {field: (column, "unchanged") for field, column in _CIFAR_LABELS[data_format].items()}
    fields["data"] = "image", conversions["image"]
    return Export(name, Converted(pipeline, fields), dataset.classes, description)


def _export_photos(
    name: str, pipeline: Pipeline, conversion: Conversion, classes: Sequence[str] | None
) -> Export:
    """Lay out a folder of photos as MindSpore's converter for ImageNet does."""
    fields: Fields = {"image": ("image", conversion)}
    if classes is not None and "label" in pipeline.columns:
        fields["label"] = "label", "int32"
    fields["file_name"] = "path", "file name"
    fields |= {
        column: (column, "unchanged") for column in pipeline.columns if column not in (*fields, "path")
    }
    return Export(name, Converted(pipeline, fields), classes, "imagenet_schema")


def _prepare_images(
    dataset: Dataset, size: Size | None, encoding: Encoding | None
) -> tuple[Pipeline, dict[str, Conversion]]:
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
    conversions: dict[str, Conversion] = {}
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
