"""What to write for a source, with the file names and fields of MindSpore's converter for it, if it has one."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from feedline.batch.column import Column, dense_groups, merge
from feedline.batch.samples import Samples
from feedline.core.errors import DataError, RowError
from feedline.core.spec import Spec
from feedline.dataset.dataset import Dataset
from feedline.formats.images import encoders
from feedline.plan.pipeline import Pipeline
from feedline.plan.source import Options, Reader, Source
from feedline.sources import open as opening
from feedline.sources.paths import PathLike
from feedline.sources.shards.mindrecord import MindRecordTable
from feedline.steps.step import Step
from feedline.tools.convert.write import Export
from feedline.transforms.geometry.resizing import Resize

Encoding: TypeAlias = Literal["png", "jpeg", "raw"]
Size: TypeAlias = int | tuple[int, int]
Form: TypeAlias = Literal["as it is", "png", "jpeg", "int32", "file name", "row number"]
_Fields: TypeAlias = dict[str, tuple[str, Form]]

_CIFAR_LABELS = {
    "CIFAR-10": {"label": "label"},
    "CIFAR-100": {"fine_label": "label", "coarse_label": "coarse_label"},
}
_MNISTS = "MNIST", "Fashion-MNIST"


def outputs_for(
    source: PathLike, name: str, split: str | None, size: Size | None, encoding: Encoding | None
) -> list[Export]:
    """By default every split of CIFAR and MNIST, and of anything else what `fl.open` gives."""
    kind, present = opening.survey(source)
    if kind not in (*_CIFAR_LABELS, *_MNISTS):
        dataset = opening.open(source, split)
        pipeline, forms = _prepared(dataset, size, encoding)
        if kind == "image folder":
            return [_photos(name, pipeline, forms["image"], dataset.classes)]
        fields: _Fields = {column: (column, forms.get(column, "as it is")) for column in pipeline.columns}
        description = getattr(pipeline.source, "description", Export.description)
        return [Export(name, Converted(pipeline, fields), dataset.classes, description)]
    splits: Sequence[str] = (
        ("train", "test") if split == "all" else [split] if split else present or ["train"]
    )
    return [
        _small_images(kind, name, each, opening.open(source, each), size, encoding or "png")
        for each in splits
    ]


def _small_images(
    kind: str, name: str, split: str, dataset: Dataset, size: Size | None, encoding: Encoding
) -> Export:
    pipeline, forms = _prepared(dataset, size, encoding)
    fields: _Fields
    if kind in _MNISTS:
        name, description, fields = (
            f"{name}_{split}.mindrecord",
            "mnist_schema",
            {"label": ("label", "as it is")},
        )
    else:
        name, description = name if split == "train" else f"{name}_test", f"img_{split}"
        fields = {"id": ("label", "row number")}
        fields |= {field: (column, "as it is") for field, column in _CIFAR_LABELS[kind].items()}
    fields["data"] = "image", forms["image"]
    return Export(name, Converted(pipeline, fields), dataset.classes, description)


def _photos(name: str, pipeline: Pipeline, form: Form, classes: Sequence[str] | None) -> Export:
    label: _Fields = {"label": ("label", "int32")} if "label" in pipeline.columns else {}
    fields: _Fields = {"image": ("image", form), **label, "file_name": ("path", "file name")}
    return Export(name, Converted(pipeline, fields), classes, "imagenet_schema")


def _prepared(
    dataset: Dataset, size: Size | None, encoding: Encoding | None
) -> tuple[Pipeline, dict[str, Form]]:
    """The columns to store, and the form for each one of images. Files stay untouched unless they must change."""
    pipeline = dataset._pipeline
    files = {node.outputs[0]: node.inputs[0] for node in pipeline.nodes}  # a source's only steps decode
    slots = dict(pipeline.slots)
    if isinstance(pipeline.source, MindRecordTable):  # its fields keep their names
        slots = {str(files.get(slot, slot)): slot for slot in slots.values()}
    if size is None and encoding is None:
        slots = {name: files.get(slot, slot) for name, slot in slots.items()}
    pipeline = Pipeline(pipeline.source, pipeline.nodes, slots)
    forms: dict[str, Form] = {}
    for name, spec in pipeline.columns.items():
        if name == "image" or _is_pixels(spec):
            chosen = encoding or ("png" if slots[name] in files else "raw")
            forms[name] = "as it is" if chosen == "raw" else chosen
    if size or encoding:
        if not forms or not all(_is_pixels(pipeline.columns[name]) for name in forms):
            raise DataError(
                f"--resize and --encode need images of uint8 pixels, but the source is {dataset!r}"
            )
        dataset = Dataset(pipeline, dataset._class_names, (), dataset._step_counts)
        if size:
            for name in forms:
                dataset = dataset.map(Resize(size), name)
        pipeline = dataset._pipeline
    return pipeline, forms


def _is_pixels(spec: Spec) -> bool:
    return spec.dtype == np.uint8 and spec.layout is not None


_SPECS = {"png": Spec(bytes), "jpeg": Spec(bytes), "int32": Spec(np.int32), "row number": Spec(np.int64)}


class Converted(Source):
    """`fields` gives for each new column an old one, and its form."""

    def __init__(self, source: Source, fields: Mapping[str, tuple[str, Form]]) -> None:
        self._source, self._fields = source, fields
        self.columns = {name: _SPECS.get(form, source.columns[old]) for name, (old, form) in fields.items()}

    def __len__(self) -> int:
        return len(self._source)

    def reader(self, names: Sequence[str], options: Options) -> Reader:
        fields = {name: self._fields[name] for name in names}
        return _Reader(
            self._source.reader([*dict.fromkeys(old for old, _ in fields.values())], options), fields
        )

    def origin(self, index: int) -> str | None:
        return self._source.origin(index)

    @property
    def runs_python(self) -> bool:
        return self._source.runs_python

    def recipe(self) -> object:
        return "converted", self._source.recipe(), tuple(self._fields.items())

    def random_step(self) -> Step | None:
        return self._source.random_step()


@dataclass(frozen=True)
class _Reader:
    inner: Reader
    fields: Mapping[str, tuple[str, Form]]

    def __call__(self, samples: Samples) -> dict[str, Column]:
        with samples.blaming():
            read = {name: column.loaded(samples.buffers) for name, column in self.inner(samples).items()}
            return {name: _in_form(read[old], form, samples) for name, (old, form) in self.fields.items()}

    def explain(self) -> list[str]:
        return self.inner.explain()


def _in_form(column: Column, form: Form, samples: Samples) -> Column:
    values: Any = column.values
    match form:
        case "as it is":
            return column
        case "row number":
            return Column(samples.indices)
        case "int32":
            return Column(values.astype(np.int32))
        case "file name":  # which need not be UTF-8, as the field must
            return Column([os.fsencode(name).decode(errors="backslashreplace") for name in values])
    pieces = []
    for rows, (spec,), (images,) in dense_groups([column]):
        rows = np.arange(len(column)) if rows is None else rows
        try:
            encoder = encoders.pngs if form == "png" else encoders.jpegs
            pieces.append(
                (rows, Column(encoder(np.moveaxis(images, 1, 3) if spec.layout == "CHW" else images)))
            )
        except RowError as error:
            raise RowError(rows[error.row], error.problem) from None
    return merge(pieces, samples.buffers)
