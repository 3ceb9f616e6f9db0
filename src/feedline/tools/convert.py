"""What to write for a source, with the file names and fields of MindSpore's converter for it, if it has one."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from feedline.batch.column import Column, dense_groups, merge
from feedline.batch.context import BatchContext
from feedline.core.errors import DataError, format_list, renumber_errors
from feedline.core.spec import Spec
from feedline.engine.columns import is_sources_decoding
from feedline.engine.dataset import Dataset
from feedline.engine.pipeline import Pipeline, Slot
from feedline.engine.source import Options, Reader, Source, loaded
from feedline.engine.wrappers import Wrapper
from feedline.io import encoders
from feedline.ops.image import as_hwc
from feedline.ops.resizing import Resize
from feedline.ops.targets import Mask
from feedline.sources.shards.mindrecord import MindRecordTable, to_store
from feedline.tools.data import Data
from feedline.tools.write_mindrecord import Export

Encoding: TypeAlias = Literal["png", "jpeg", "raw"]
Size: TypeAlias = int | tuple[int, int]
Form: TypeAlias = Literal["as it is", "png", "jpeg", "mask png", "int32", "file name", "row number"]
_Fields: TypeAlias = dict[str, tuple[str, Form]]

_CIFAR_LABELS = {
    "CIFAR-10": {"label": "label"},
    "CIFAR-100": {"fine_label": "label", "coarse_label": "coarse_label"},
}
_MNISTS = "MNIST", "Fashion-MNIST"
_WITH_PATHS = "mask folder", "VOC", "COCO", "YOLO"
_PHOTOS = "image folder", "image folder with metadata", "table"


def outputs_for(
    data: Data, name: str, split: str | None, size: Size | None, encoding: Encoding | None
) -> list[Export]:
    """By default every split, each in files of its own."""
    kind, surveyed = data.survey(split)
    present = [*filter(None, surveyed.values())]
    if kind in (*_CIFAR_LABELS, *_MNISTS):
        splits = ("train", "test") if split == "all" else [split] if split else present or ["train"]
        return [_small_images(kind, name, each, data.open(each), size, encoding or "png") for each in splits]
    if split or not present:
        return [_export(kind, name, data.open(split), size, encoding)]
    names = {each: name if each == "train" else f"{name}_{each}" for each in present}
    return [_export(kind, names[each], data.open(each), size, encoding) for each in present]


def _export(kind: str, name: str, dataset: Dataset, size: Size | None, encoding: Encoding | None) -> Export:
    pipeline, forms = _prepared(dataset, size, encoding)
    if kind in _PHOTOS:
        return _photos(name, pipeline, forms["image"], dataset.classes)
    masks = {column: pipeline.columns[column] for column, form in forms.items() if form == "mask png"}
    table, (pipeline, notes) = pipeline.source, to_store(pipeline, dataset._followers, masks)
    fields: _Fields = {column: (column, forms.get(column, "as it is")) for column in pipeline.columns}
    if kind in _WITH_PATHS:
        fields["path"] = "path", "file name"
    description = table.description if isinstance(table, MindRecordTable) else Export.description
    converted = Converted(pipeline, fields)
    return Export(
        name, converted, dataset.classes, description, targets=notes, category_ids=dataset.category_ids
    )


def _small_images(
    kind: str, name: str, split: str, dataset: Dataset, size: Size | None, encoding: Encoding
) -> Export:
    pipeline, forms = _prepared(dataset, size, encoding)
    fields: _Fields
    if kind in _MNISTS:
        name, description = f"{name}_{split}.mindrecord", "mnist_schema"
        fields = {"label": ("label", "as it is")}
    else:
        name, description = name if split == "train" else f"{name}_test", f"img_{split}"
        fields = {"id": ("label", "row number")}
        fields |= {field: (column, "as it is") for field, column in _CIFAR_LABELS[kind].items()}
    fields["data"] = "image", forms["image"]
    return Export(name, Converted(pipeline, fields), dataset.classes, description)


def _photos(name: str, pipeline: Pipeline, form: Form, classes: Sequence[str] | None) -> Export:
    is_labelled = classes is not None and "label" in pipeline.columns
    label: _Fields = {"label": ("label", "int32")} if is_labelled else {}
    fields: _Fields = {"image": ("image", form), **label, "file_name": ("path", "file name")}
    fields |= {each: (each, "as it is") for each in pipeline.columns if each not in (*fields, "path")}
    return Export(name, Converted(pipeline, fields), classes, "imagenet_schema")


def _prepared(
    dataset: Dataset, size: Size | None, encoding: Encoding | None
) -> tuple[Pipeline, dict[str, Form]]:
    """The columns to store, and the form for each one of images. Files stay untouched unless they must change."""
    pipeline, targets = dataset._pipeline, dataset._followers
    files = {node.outputs[0]: node.inputs[0] for node in pipeline.nodes if is_sources_decoding(node.steps[0])}
    slots = dict(pipeline.slots)
    if isinstance(pipeline.source, MindRecordTable):  # its fields keep their names
        slots = {
            name if name in targets else _field(name, files.get(slot, slot)): slot
            for name, slot in slots.items()
        }
    if size is None and encoding is None:
        slots = {name: files.get(slot, slot) for name, slot in slots.items()}
    pipeline = Pipeline(pipeline.source, pipeline.nodes, slots)
    forms: dict[str, Form] = {}
    for name, spec in pipeline.columns.items():
        if name == "image" or (_is_encodable(spec) and name not in targets):
            chosen = encoding or ("png" if slots[name] in files else "raw")
            forms[name] = "as it is" if chosen == "raw" else chosen
    if size or encoding:
        if not forms or not all(_is_encodable(pipeline.columns[name]) for name in forms):
            raise DataError(
                f"--resize and --encode need images of uint8 pixels, but the source is {dataset!r}"
            )
        if len(forms) > 1:
            raise DataError(
                f"{format_list(forms)} would all be treated as photos, which ruins a mask. Leave out "
                "--resize and --encode, or map each column as it needs and use fl.write_mindrecord"
            )
        dataset = Dataset(pipeline, dataset._class_names, (), dataset._step_counts, targets)
        if size:
            for name in forms:
                dataset = dataset.map(Resize(size), name)
        dataset._check_can_deliver(dataset.columns)
        pipeline = dataset._pipeline
    for name, spec in pipeline.columns.items():
        is_mask = name in targets and isinstance(targets[name].target, Mask)
        if is_mask and encoding != "raw" and spec.dtype in (np.uint8, np.uint16) and len(spec.shape) == 2:
            forms[name] = "mask png"
    return pipeline, forms


def _field(name: str, stored: Slot) -> str:
    return stored if isinstance(stored, str) else name


def _is_encodable(spec: Spec) -> bool:
    return spec.dtype == np.uint8 and spec.layout is not None


_SPECS = {
    **dict.fromkeys(("png", "jpeg", "mask png"), Spec(bytes)),
    "int32": Spec(np.int32),
    "row number": Spec(np.int64),
}


class Converted(Wrapper):
    """`fields` gives for each new column an old one, and its form."""

    def __init__(self, source: Source, fields: Mapping[str, tuple[str, Form]]) -> None:
        super().__init__(source)
        self._fields = fields
        self.columns = {name: _SPECS.get(form, source.columns[old]) for name, (old, form) in fields.items()}

    def reader(self, names: Sequence[str], options: Options) -> Reader:
        fields = {name: self._fields[name] for name in names}
        return _ConvertedReader(
            self.source.reader([*dict.fromkeys(old for old, _ in fields.values())], options), fields
        )


@dataclass(frozen=True)
class _ConvertedReader:
    inner: Reader
    fields: Mapping[str, tuple[str, Form]]

    def __call__(self, context: BatchContext) -> dict[str, Column]:
        read = loaded(self.inner, context)
        with context.error_context():
            return {name: _in_form(read[old], form, context) for name, (old, form) in self.fields.items()}

    def explain(self) -> list[str]:
        return self.inner.explain()


def _in_form(column: Column, form: Form, context: BatchContext) -> Column:
    values: Any = column.values
    match form:
        case "as it is":
            return column
        case "row number":
            return Column(context.indices)
        case "mask png":
            return Column([*map(encoders.mask_png, values)])
        case "int32":
            return Column(values.astype(np.int32))
        case "file name":  # which need not be UTF-8, as the field must
            return Column([os.fsencode(name).decode(errors="backslashreplace") for name in values])
    encode, pieces = encoders.pngs if form == "png" else encoders.jpegs, []
    for rows, (spec,), (images,) in dense_groups([column]):
        rows = np.arange(len(column)) if rows is None else rows
        with renumber_errors(rows):
            pieces.append((rows, Column(encode(as_hwc(images, spec)))))
    return merge(pieces, context.buffers)
