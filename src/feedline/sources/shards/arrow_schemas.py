"""What Arrow's schemas say, with Hugging Face's notes in them, and whether those of several files agree."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from feedline.core.errors import DataError, listing, warn
from feedline.core.spec import Spec
from feedline.formats.arrow import Leaf, fields_of, pyarrow
from feedline.sources.shards.table import chosen_columns


@dataclass(frozen=True)
class Schema:
    owner: str
    """The file's name, for messages."""
    fields: dict[str, Leaf]
    features: dict[str, Any]
    """What Hugging Face's `datasets` says of each column, if it wrote the file."""

    @classmethod
    def of(cls, owner: str, schema: Any) -> "Schema":
        with parsing(owner, "its schema"):
            pairs = [pair for column in schema for pair in fields_of(column.name, column.type)]
        if len(fields := dict(pairs)) < len(pairs):
            raise DataError(f"Cannot read {owner}: two of its columns have the same name. Rename one.")
        return cls(owner, fields, _features(schema.metadata or {}))

    def feature(self, column: str) -> dict[str, Any]:
        """That of the column's innermost values, through any structs and lists."""
        feature: Any = self.features
        leaf = self.fields[column]
        for part in leaf.path[: len(leaf.path) - leaf.is_file]:
            feature = _item_of(feature.get(part))
        return dict(feature)

    def classes(self, column: str) -> list[str] | None:
        feature = self.feature(column)
        names = feature.get("names") if feature.get("_type") == "ClassLabel" else None
        return [*map(str, names)] if isinstance(names, list) else None


def agreed_columns(schemas: Sequence[Schema], columns: str | Sequence[str] | None) -> dict[str, Spec]:
    fields = {name: field for schema in schemas for name, field in schema.fields.items()}
    names = list(fields) if columns is None else chosen_columns(columns, fields)
    specs = {name: spec for name in names if (spec := fields[name].spec)}
    if odd := [name for name in names if name not in specs]:
        problem = f"No array can hold the type of {listing(odd)} in {schemas[0].owner}"
        if columns is not None or not specs:
            raise DataError(f"{problem}. Choose other columns, or store it as numbers, text or bytes.")
        warn(f"{problem}, so it is left out. Choose with columns=.")
    if not specs:
        raise DataError(f"Cannot read {schemas[0].owner}: it has no columns.")
    for schema in schemas:
        for name, spec in specs.items():
            if (found := name in schema.fields and schema.fields[name].spec) != spec:
                raise DataError(
                    f"The column {name!r} is {found or 'absent'} in {schema.owner}, but {spec} in another file. "
                    "Open files of one dataset, or name the columns that they share in columns=."
                )
    return specs


def agreed_classes(schemas: Sequence[Schema], columns: Mapping[str, Spec]) -> list[str] | None:
    """Those of `label`, or else of the first column that has any and is no list or part of a struct."""
    plain = [name for name in columns if len(schemas[0].fields[name].path) == 1 and not columns[name].shape]
    found = {name: classes_in(schemas, name) for name in plain}
    return found.get("label") if "label" in columns else next(filter(None, found.values()), None)


def classes_in(schemas: Sequence[Schema], name: str) -> list[str] | None:
    named = [(schema.owner, names) for schema in schemas if (names := schema.classes(name))]
    for owner, names in named:
        if names != named[0][1]:
            raise DataError(
                f"The classes of {name!r} differ between {named[0][0]} and {owner}, so a label "
                "would mean two things. Open files of one dataset."
            )
    return named[0][1] if named else None


@contextlib.contextmanager
def parsing(owner: str, part: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except (OSError, ValueError, LookupError, pyarrow().ArrowException) as error:
        cause = " ".join(str(error).split())[:200].rstrip(".")
        raise DataError(
            f"Cannot read {owner}: {part} is damaged ({cause}). Download or copy it again."
        ) from error


def _item_of(feature: Any) -> dict[str, Any]:
    """A list is written as one, or as a "feature" beside its "_type"."""
    while True:
        if isinstance(feature, list) and feature:
            feature = feature[0]
        elif isinstance(feature, dict) and isinstance(feature.get("_type"), str) and "feature" in feature:
            feature = feature["feature"]
        else:
            return feature if isinstance(feature, dict) else {}


def _features(metadata: dict[bytes, bytes]) -> dict[str, Any]:
    try:
        return dict(json.loads(metadata[b"huggingface"])["info"]["features"].items())
    except (ValueError, KeyError, TypeError, AttributeError):
        return {}
