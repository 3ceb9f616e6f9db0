"""Targets in the notes of a MindRecord header. What is stored has been read, so a mask holds classes."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import get_args

from feedline.core.errors import DataError
from feedline.core.spec import ObjectsSpec, Spec, is_image
from feedline.dataset import tying
from feedline.formats.mindrecord.header import TargetNote
from feedline.plan.pipeline import Pipeline
from feedline.steps.step import Place
from feedline.steps.value import changed_arguments
from feedline.targets.columns import POINTS, RINGS, SIZE, JoiningStep, SplittingStep, parts_of, spec_of
from feedline.targets.following import Follower, Followers
from feedline.targets.kinds import InstanceNumbers, Mask, Matrix, Objects, Target
from feedline.targets.matrices import MATRIX
from feedline.transforms.decoding import ENCODED

_KINDS = {kind.__name__: kind for kind in (*get_args(Target), InstanceNumbers)}


def to_store(
    pipeline: Pipeline, followers: Followers, encoded: Mapping[str, Spec]
) -> tuple[Pipeline, list[TargetNote]]:
    """With objects as plain columns, and the notes. `encoded` has the masks that are stored as image files."""
    targets = {name: each.target for name, each in followers.items()}
    for name, spec in pipeline.columns.items():
        if isinstance(spec, ObjectsSpec):  # also those whose image has been dropped
            pipeline, targets[name] = _split(pipeline, name, spec, targets.get(name))
    notes = []
    for name, target in targets.items():
        if isinstance(target, Mask):  # without its values, which must not be applied again
            target = Mask(
                0 if target.fill is None and target.values == "binary" else target.fill,
                None,
                target.flip_pairs,
            )
        note = {"name": name, "kind": type(target).__name__, "arguments": changed_arguments(target)}
        scale = followers[name].scale if name in followers else 1
        dtype = encoded[name].dtype.name if name in encoded else None
        notes.append(TargetNote.model_validate(note | {"scale": scale, "encoded": dtype}))
    return pipeline, notes


def _split(pipeline: Pipeline, name: str, spec: ObjectsSpec, tied: object) -> tuple[Pipeline, Objects]:
    parts = parts_of(spec)
    columns = {part: f"{name}.{part}" for part in parts}
    own = {f"{name}.{part}" for part in (SIZE, RINGS, POINTS) if part in spec.fields}
    if taken := own | (pipeline.columns.keys() & columns.values()):
        raise DataError(f"Storing {name!r} takes the name {min(taken)!r}. Rename or drop the column or field")
    pairs = tied.flip_pairs if isinstance(tied, Objects) else None
    target = Objects(spec.box_format, normalized=spec.normalized, fields=[*columns.items()], flip_pairs=pairs)
    step = SplittingStep(Place(0, f"storing {name!r}"), target, inputs=(spec,), outputs=tuple(parts.values()))
    order = [new for old in pipeline.columns for new in (columns.values() if old == name else [old])]
    return pipeline.mapped([name], [step], [*columns.values()]).kept(order), target


def stored_names(names: Sequence[str], notes: Sequence[TargetNote]) -> list[str]:
    """The columns that hold these."""
    parts = {}
    for note in notes:
        with _as_damage(note):
            parts[note.name] = [*_parts(note).values()]
    return [*dict.fromkeys(each for name in names for each in parts.get(name) or [name])]


def declared(pipeline: Pipeline, notes: Sequence[TargetNote]) -> tuple[Pipeline, Followers]:
    """With those targets tied again that are among the columns, if `image` is."""
    followers = {}
    for note in notes:
        with _as_damage(note):
            if (parts := _parts(note)) and {*parts.values()} <= pipeline.columns.keys():
                pipeline = _joined(pipeline, note.name, parts, target := Objects(**note.arguments))
                follower = Follower(note.name, Objects("xyxy", flip_pairs=target.flip_pairs))
                pipeline = tying.tied_as_before(pipeline, follower, None)
            elif {"image", note.name} <= pipeline.columns.keys():
                follower = _follower(note, pipeline.columns[note.name])
                pipeline = tying.tied_as_before(pipeline, follower, note.encoded)
            else:
                continue
        followers[note.name] = follower
    return pipeline, followers if "image" in pipeline.columns else {}


@contextlib.contextmanager
def _as_damage(note: TargetNote) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise DataError(f"its header is damaged at the target {note.name!r:.80}: {error}") from None


def _parts(note: TargetNote) -> dict[str, str]:
    return dict(Objects(**note.arguments).fields or ()) if note.kind == "Objects" else {}


def _joined(pipeline: Pipeline, name: str, parts: Mapping[str, str], target: Objects) -> Pipeline:
    spec = spec_of({part: pipeline.columns[column] for part, column in parts.items()}, target)
    inputs, specs = [parts[part] for part in parts_of(spec)], tuple(parts_of(spec).values())
    step = JoiningStep(Place(0, f"the target {name!r}"), target, inputs=specs, outputs=(spec,))
    order = dict.fromkeys(name if each in inputs else each for each in pipeline.columns)
    return pipeline.mapped(inputs, [step], [name]).kept([*order])


def _follower(note: TargetNote, spec: Spec) -> Follower:
    if not (kind := _KINDS.get(note.kind)):
        raise ValueError(f"there is no kind {note.kind!r:.80}. Upgrade feedline")
    as_array = spec == MATRIX if kind is Matrix else is_image(spec)
    if kind is Objects or not (kind is Mask and spec == ENCODED if note.encoded else as_array):
        raise ValueError(f"{spec} is no {note.kind}")
    return Follower(note.name, kind(**note.arguments), note.scale)
