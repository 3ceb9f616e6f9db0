"""The JSON Schema of saved pipelines. `python tests/schema.py` writes it to `src/feedline/schema.json`."""

import dataclasses
import inspect
from typing import Any, TypeAlias

import numpy as np
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import core_schema
from support import ROOT

from feedline import Dataset
from feedline.interop.dataset_json import METHOD_KEYS
from feedline.interop.transform_json import list_built_ins
from feedline.ops.arguments import get_validator
from feedline.ops.containers import STEP_SCHEMA
from feedline.ops.serialize import DTYPE_PATTERN, VERSION, encode_value, format_json
from feedline.ops.step import Operation
from feedline.sources.open import READERS

Schema: TypeAlias = dict[str, Any]


def _ref(name: str) -> Schema:
    return {"$ref": f"#/$defs/{name}"}


def _object(properties: Schema, required: list[str]) -> Schema:
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def _list(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def _or_null(schema: Schema) -> Schema:
    return {"anyOf": [schema, {"type": "null"}]}


_INTEGER, _STRING = {"type": "integer"}, {"type": "string"}
_HEADER = {"$schema": _STRING, "feedline": {"const": VERSION, "description": "The format's version"}}
_NAMES = {"anyOf": [_STRING, _list(_STRING)]}
_KEY_SCHEMAS: Schema = {
    "arrays": {"type": "object"},
    "classes": _list(_STRING),
    "columns": _NAMES,
    "fold": _INTEGER,
    "k": _INTEGER,
    "overlap": {"anyOf": [_INTEGER, _list(_INTEGER)]},
    "scale": {"type": "number"},
    "size": {"anyOf": [_INTEGER, _list(_INTEGER)]},
    "folder": _or_null(_STRING),
    "fractions": _list({"type": "number", "minimum": 0}),
    "groups": _or_null(_STRING),
    "indices": {"type": ["array", "object"]},
    "input_columns": _or_null(_NAMES),
    "max_bytes": _or_null(_INTEGER),
    "names": {"type": "object", "additionalProperties": _STRING},
    "operations": {"anyOf": [_ref("transform"), _list(_ref("transform"))]},
    "other": _ref("dataset"),
    "output_columns": _or_null(_NAMES),
    "part": _INTEGER,
    "seed": _INTEGER,
    "stratify": _or_null(_STRING),
    "targets": {"type": "object", "additionalProperties": {"type": "object", "required": ["kind"]}},
}


class _AsSaved(GenerateJsonSchema):
    """Makes pydantic's schema of an argument, with values as `encode_value` writes them."""

    def bytes_schema(self, schema: core_schema.BytesSchema) -> Schema:
        return _object({"$bytes": {"type": "string", "pattern": "^([0-9a-fA-F]{2})*$"}}, ["$bytes"])

    def enum_schema(self, schema: core_schema.EnumSchema) -> Schema:
        return {"enum": [member.name for member in schema["members"]]}

    def float_schema(self, schema: core_schema.FloatSchema) -> Schema:
        number = super().float_schema(schema)
        if not schema.get("allow_inf_nan", True) or "maximum" in number:
            return number
        return {"anyOf": [number, _object({"$float": {"enum": ["nan", "-nan", "inf", "-inf"]}}, ["$float"])]}

    def is_instance_schema(self, schema: core_schema.IsInstanceSchema) -> Schema:
        if schema["cls"] is slice:
            return _object({"$slice": _list(_or_null(_INTEGER)) | {"minItems": 1, "maxItems": 3}}, ["$slice"])
        if schema["cls"] is np.ndarray:
            dtype = {"type": "string", "pattern": f"^({DTYPE_PATTERN})$"}
            return _object({"$array": {}, "dtype": dtype, "shape": _list(_INTEGER)}, ["$array", "dtype"])
        return super().is_instance_schema(schema)


def make_schema() -> Schema:
    transforms = {name: _transform(name, cls) for name, cls in sorted(list_built_ins().items())}
    steps = {name: _method(name, keys) for name, keys in METHOD_KEYS.items()}
    sources = {name: _source(name) for name in sorted(READERS)}
    registered = {"required": ["registered"], "properties": {"registered": {"const": True}}}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "A feedline transform, list of transforms or dataset",
        "if": {"type": "array"},
        "then": _list(_ref("transform")) | {"minItems": 1},
        "else": {"if": {"required": ["op"]}, "then": _ref("transform"), "else": _ref("dataset")},
        "$defs": {
            "dataset": _object(
                _HEADER | {"source": _by_name("from", sources), "steps": _list(_by_name("step", steps))}, []
            )
            | {"anyOf": [{"required": ["source"]}, {"required": ["steps"]}]},
            "transform": {
                "if": registered,
                "then": {"type": "object", "properties": _HEADER | {"op": _STRING}, "required": ["op"]},
                "else": _by_name("op", transforms),
            },
        },
    }


def _by_name(key: str, kinds: dict[str, Schema]) -> Schema:
    """Allow one of several objects, told apart by a key. A validator then complains about that one alone."""
    return {
        "type": "object",
        "required": [key],
        "properties": {key: {"enum": list(kinds)}},
        "allOf": [
            {"if": {"properties": {key: {"const": name}}, "required": [key]}, "then": kind}
            for name, kind in kinds.items()
        ],
    }


def _transform(name: str, cls: type[Operation]) -> Schema:
    properties: Schema = {"$schema": {}, "feedline": {"const": VERSION}, "op": {}}
    required = []
    for field in dataclasses.fields(cls):
        argument = get_validator(cls, field.name).json_schema(schema_generator=_AsSaved)
        properties[field.name] = _resolve_refs(argument, argument.get("$defs", {}))
        if field.default is dataclasses.MISSING:
            required.append(field.name)
        else:
            properties[field.name]["default"] = encode_value(field.default)
    return {"description": (inspect.getdoc(cls) or name).splitlines()[0], **_object(properties, required)}


def _resolve_refs(node: Any, definitions: Schema) -> Any:
    """Inline pydantic's own definitions, and refer to that of a transform wherever a step is marked."""
    if node == STEP_SCHEMA:
        return _ref("transform")
    if isinstance(node, dict):
        node = definitions.get(node.get("$ref", "").removeprefix("#/$defs/"), {}) | node
        return {
            key: _resolve_refs(value, definitions)
            for key, value in node.items()
            if key not in ("$ref", "$defs")
        }
    return [_resolve_refs(item, definitions) for item in node] if isinstance(node, list) else node


def _method(name: str, keys: tuple[str, ...]) -> Schema:
    """Describe a step of a dataset. A key is optional if the method has a default, unless it is the only one."""
    parameters = inspect.signature(getattr(Dataset, name)).parameters
    optional = {key for key, parameter in parameters.items() if parameter.default is not parameter.empty}
    required = [key for key in keys if key not in optional or len(keys) == 1]
    return _object({"step": {}} | {key: _KEY_SCHEMAS[key] for key in keys}, required)


def _source(name: str) -> Schema:
    properties, required = {"from": {}}, []
    for key, parameter in inspect.signature(READERS[name]).parameters.items():
        if parameter.default is parameter.empty:
            properties[key] = {}
            required.append(key)
        else:
            properties[key] = {"default": parameter.default}
    return _object(properties, required)


if __name__ == "__main__":
    (ROOT / "src/feedline/schema.json").write_text(format_json(make_schema()) + "\n")
