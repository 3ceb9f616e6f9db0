"""Targets in the notes of a MindRecord header. What is stored has been read, so a mask holds classes."""

from collections.abc import Mapping, Sequence
from typing import get_args

from feedline.core.errors import DataError
from feedline.core.spec import Spec, is_image
from feedline.dataset import tying
from feedline.formats.mindrecord.header import TargetNote
from feedline.plan.pipeline import Pipeline
from feedline.steps.value import arguments_of
from feedline.targets.following import Follower, Followers
from feedline.targets.kinds import Mask, Matrix, Target
from feedline.targets.matrices import MATRIX
from feedline.transforms.decoding import ENCODED

_KINDS = {kind.__name__: kind for kind in get_args(Target)}


def notes_of(followers: Followers, encoded: Mapping[str, Spec]) -> list[TargetNote]:
    """`encoded` has the masks that are stored as image files."""
    notes = []
    for name, follower in followers.items():
        target = follower.target
        if isinstance(target, Mask):  # without its values, which must not be applied again
            target = Mask(0 if target.fill is None and target.values == "binary" else target.fill)
        note = {"name": name, "kind": type(target).__name__, "arguments": arguments_of(target)}
        dtype = encoded[name].dtype.name if name in encoded else None
        notes.append(TargetNote.model_validate(note | {"scale": follower.scale, "encoded": dtype}))
    return notes


def declared(pipeline: Pipeline, notes: Sequence[TargetNote]) -> tuple[Pipeline, Followers]:
    """With those targets tied again that are among the columns, if `image` is."""
    followers = {}
    for note in notes:
        if {"image", note.name} <= pipeline.columns.keys():
            try:
                followers[note.name] = follower = _follower(note, pipeline.columns[note.name])
                pipeline = tying.tied_as_before(pipeline, follower, note.encoded)
            except (TypeError, ValueError) as error:
                raise DataError(f"its header is damaged at the target {note.name!r:.80}: {error}") from None
    return pipeline, followers


def _follower(note: TargetNote, spec: Spec) -> Follower:
    if not (kind := _KINDS.get(note.kind)):
        raise ValueError(f"there is no kind {note.kind!r:.80}. Upgrade feedline")
    as_array = spec == MATRIX if kind is Matrix else is_image(spec)
    if not (kind is Mask and spec == ENCODED if note.encoded else as_array):
        raise ValueError(f"{spec} is no {note.kind}")
    return Follower(note.name, kind(**note.arguments), note.scale)
