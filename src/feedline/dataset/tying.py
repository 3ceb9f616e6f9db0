"""Tying targets to a pipeline's image, and keeping them tied through `map`."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias, TypeVar

import numpy as np

from feedline.batch.column import Column
from feedline.batch.samples import Samples
from feedline.core.errors import DataError, SampleError, listing, suggestion, warn
from feedline.core.spec import is_image, is_text
from feedline.dataset.decoding import is_sources_decoding
from feedline.dataset.inference import inferred_over
from feedline.plan.pipeline import Pipeline, Slot
from feedline.plan.program import Program
from feedline.plan.source import Options
from feedline.steps.step import Binder, Operation, Place, Step
from feedline.steps.transform import Transform, VectorisedStep
from feedline.targets.fitting import PATHS, FittingStep, files_of, sizes_of
from feedline.targets.following import Follower, followed, looks_at_mask, moves_pixels
from feedline.targets.kinds import Mask, Matrix, Target
from feedline.targets.masks import MaskReader
from feedline.targets.matrices import MATRIX, WithoutSize
from feedline.transforms.containers import KeepsGeometry, bind_all
from feedline.transforms.decoding import ENCODED, Decode

Followers: TypeAlias = Mapping[str, Follower]
Learned = TypeVar("Learned")

_ROWS_TRIED = 8
_STORED = "\0image"


def tied(pipeline: Pipeline, name: str, target: Target) -> tuple[Pipeline, Follower]:
    """With a column read as a target. Its first rows show a mask's dtype, or an aligned image's scale."""
    _check_can_tie(pipeline, name, target)
    if isinstance(target, Matrix):
        return _fitted(pipeline, Follower(name, target)), Follower(name, target)
    slot, own_decode = _stored(pipeline, name)
    pipeline = pipeline.with_slots({name: slot})
    spec = pipeline.columns[name]
    if not (is_image(spec) or spec in (ENCODED, PATHS)) or (
        isinstance(target, Mask) and spec.dtype.kind == "f"
    ):
        raise DataError(
            f"{name!r} is {spec}, but a target holds images, their files' bytes or paths, and a Mask whole numbers"
        )
    if isinstance(target, Mask):
        if _was_decoded_by_source(pipeline, name):
            raise DataError(
                f"{name!r} has been decoded as a picture, which loses palette indices and 16 bits. "
                "Call with_targets before cache, concat and map"
            )
        follower = Follower(name, target)
        return _fitted(pipeline, follower, classes=_dtype_of_classes(pipeline, name, target).name), follower
    own_decode = own_decode or (Decode() if is_text(spec) else None)
    follower = Follower(name, target, _scale_of(pipeline, name, own_decode))
    return _fitted(pipeline, follower, own_decode=own_decode), follower


def tied_as_before(pipeline: Pipeline, follower: Follower, classes: str | None) -> Pipeline:
    """For a target that was stored. `classes` is the dtype of a mask that is an image file."""
    _check_can_tie(pipeline, follower.name, follower.target)
    return _fitted(pipeline, follower, classes=classes)


def with_image(pipeline: Pipeline, targets: Collection[str]) -> Pipeline:
    """The one column of images that is no target is named `image`, as `fl.open` names a sole one."""
    others = {name: spec for name, spec in pipeline.columns.items() if name not in targets}
    found = [name for name in others if is_image(others[name])] or [
        name for name in others if others[name] == ENCODED
    ]
    if "image" in pipeline.columns or len(found) != 1:
        return pipeline
    slots = {"image" if name in found else name: slot for name, slot in pipeline.slots.items()}
    return Pipeline(pipeline.source, pipeline.nodes, slots)


def _check_can_tie(pipeline: Pipeline, name: str, target: object) -> None:
    if not isinstance(target, Target):
        raise TypeError(
            f"with_targets: {name} must be one of fl.targets, as in fl.targets.Mask(), not {target!r:.80}"
        )
    image, spec = pipeline.columns.get("image"), pipeline.columns.get(name)
    if name == "image" or not image or not (image == ENCODED or is_image(image)):
        raise ValueError(
            f"Targets are tied to a column of images named 'image'. There are {listing(pipeline.columns)}. "
            "Make one with map(T.Decode(), column, 'image')"
        )
    if isinstance(target, Matrix) and spec not in (None, MATRIX):
        raise ValueError(
            f"Matrix adds a column, but there is already one named {name!r}. Choose another name"
        )
    if not isinstance(target, Matrix) and spec is None:
        raise ValueError(f"with_targets: there is no column {name!r}. {suggestion(name, pipeline.columns)}")
    moving = next(filter(moves_pixels, pipeline.kept(["image"]).steps), None)
    if moving and not (spec and any(map(moves_pixels, pipeline.kept([name]).steps))):
        raise ValueError(
            f"{name!r} would miss {moving.place.title}, which came first. Call with_targets before map"
        )


def _stored(pipeline: Pipeline, name: str) -> tuple[Slot, Decode | None]:
    """A column as its files, if it has only been decoded, and what decodes those."""
    node = pipeline.maker_of(name)
    if (
        node
        and len(node.steps) == 1
        and node.steps[0].inputs == (ENCODED,)
        and isinstance(op := node.steps[0].op, Decode)
    ):
        return node.inputs[0], op
    return pipeline.slots[name], None


def _steps_of(pipeline: Pipeline, name: str) -> tuple[Step, ...]:
    return pipeline.lineage(name, 0).steps if len(pipeline) else ()


def _was_decoded_by_source(pipeline: Pipeline, name: str) -> bool:
    """And has not been tied since."""
    steps = _steps_of(pipeline, name)
    return (
        bool(steps)
        and is_sources_decoding(steps[0])
        and not any(isinstance(step, FittingStep) for step in steps)
    )


def _with_stored_image(pipeline: Pipeline, decode: Decode | None = None) -> tuple[Pipeline, Decode | None]:
    """With the column that tells the image's size most cheaply. `decode` is in place of its own."""
    slot, own = _stored(pipeline, "image")
    pipeline = pipeline.with_slots({_STORED: slot})
    return pipeline, decode or own or Decode() if pipeline.columns[_STORED] == ENCODED else None


def _fitted(
    pipeline: Pipeline,
    follower: Follower,
    *,
    decode: Decode | None = None,
    own_decode: Decode | None = None,
    classes: str | None = None,
) -> Pipeline:
    name, target, kept = follower.name, follower.target, [*dict.fromkeys([*pipeline.slots, follower.name])]
    inputs = [_STORED, name] if name in pipeline.slots else [_STORED]
    pipeline, decode = _with_stored_image(pipeline, decode)
    step = FittingStep(Place(0, f"the target {name!r}"), target, decode, own_decode, classes, follower.scale)
    pipeline = pipeline.mapped(inputs, [step.infer(tuple(pipeline.columns[each] for each in inputs))], [name])
    if last := WithoutSize() if isinstance(target, Matrix) else own_decode:
        pipeline = _then(pipeline, name, last)
    return Pipeline(pipeline.source, pipeline.nodes, {each: pipeline.slots[each] for each in kept})


def _then(pipeline: Pipeline, name: str, op: Transform) -> Pipeline:
    step, specs = VectorisedStep(Place(0, f"decoding {name!r}"), op), (pipeline.columns[name],)
    return pipeline.mapped([name], [replace(step, inputs=specs, outputs=step.outputs_for(specs))], [name])


def _first_rows(
    pipeline: Pipeline, names: Sequence[str], learn: Callable[[list[Column], Samples], Learned]
) -> Iterator[Learned]:
    """From each of some rows that can be read. A bad one is not yet an error, unless all are bad."""
    program, failures = Program(pipeline, names, Options(fuse=False)), []
    rows = np.unique(np.linspace(0, len(pipeline) - 1, min(len(pipeline), _ROWS_TRIED), dtype=np.int64))
    for row in rows[:, None]:
        samples = program.samples(row, row, seed=0)
        try:
            read = program.read(samples)
            columns = [files_of(read[name], pipeline.columns[name]) for name in names]
            with samples.reading(columns[-1].paths).blaming(f"the target {names[-1]!r}"):
                yield learn(columns, samples)
        except SampleError as error:
            failures.append(error)
    if failures and len(failures) == len(rows):
        raise failures[0]


def _dtype_of_classes(pipeline: Pipeline, name: str, mask: Mask) -> np.dtype[np.generic]:
    spec = ENCODED if pipeline.columns[name] == PATHS else pipeline.columns[name]
    masks = [
        *_first_rows(
            pipeline, [name], lambda read, samples: MaskReader(mask).read(read[0], spec, samples.buffers)[0]
        )
    ]
    if not mask.values and {value for each in masks for value in np.unique(each).tolist()} == {0, 255}:
        warn(
            f'The first masks in {name!r} hold only 0 and 255. If 255 is the object, pass values="binary". '
            "If it is meant to be ignored, say so with values={0: 0, 255: 255}"
        )
    return np.result_type(np.uint8, np.min_scalar_type(mask.fill or 0), *(each.dtype for each in masks))


def _scale_of(pipeline: Pipeline, name: str, own_decode: Decode | None) -> int:
    pipeline, decode = _with_stored_image(pipeline)

    def scale(read: list[Column], samples: Samples) -> int:
        image, own = (
            sizes_of(*pair, samples.buffers)[0] for pair in zip(read, (decode, own_decode), strict=True)
        )
        return max(round(own[0] / image[0]), 1)

    return next(_first_rows(pipeline, [_STORED, name], scale), 1)


def bound(
    operations: Sequence[Operation],
    binder: Binder,
    inputs: Sequence[str],
    outputs: Sequence[str],
    followers: Followers,
) -> Sequence[Step]:
    """The steps of one `map`, unless they would move a target apart from its image."""
    steps = bind_all(operations, replace(binder, counts=binder.counts.copy()))
    named, moving = [name for name in inputs if name in followers], next(filter(moves_pixels, steps), None)
    if (looking := next(filter(looks_at_mask, steps), None)) and not (
        "image" in inputs and _guide(followers)
    ):
        raise DataError(f"{looking.place.title}: max_class_share needs a mask. Declare one with with_targets")
    if moving and set(named) & set(outputs):
        raise DataError(
            f"{moving.place.title}: {named[0]!r} is a target, which moves only with its image. "
            "Map the step over 'image' alone, and the target follows"
        )
    if followers and moving and "image" in inputs and "image" not in outputs:
        raise DataError(
            f"{moving.place.title}: {listing(followers)} would fit 'image', and not {listing(outputs)}. "
            "Leave output_columns out, or drop the targets with keep first"
        )
    if (
        named
        and tuple(inputs) == tuple(outputs)
        and "image" not in inputs
        and any(each.runs_python for each in steps)
    ):
        return KeepsGeometry(operations)._bind(binder)
    return bind_all(operations, binder)


def warn_of_untied(
    pipeline: Pipeline,
    steps: Sequence[Step],
    inputs: Sequence[str],
    outputs: Sequence[str],
    followers: Followers,
) -> None:
    """A source's second column of images is mostly a mask. This is said at the first step that leaves it behind."""
    if "image" not in inputs or not (moving := _first_random_move(steps)):
        return
    untied = [
        name
        for name, spec in pipeline.columns.items()
        if name not in (*inputs, *outputs, *followers)
        and is_image(spec)
        and [*map(is_sources_decoding, _steps_of(pipeline, name))] == [True]
        and pipeline.lineage(name, 0)[:2] != pipeline.lineage("image", 0)[:2]
    ]
    if untied and not _first_random_move(_steps_of(pipeline, "image")):
        warn(
            f"{moving.place.title} moves 'image' at random, but not {listing(untied)}. To move them together, "
            "first declare each a Mask or Aligned in with_targets. Drop one that you do not need with keep"
        )


def _first_random_move(steps: Sequence[Step]) -> Step | None:
    return next((step for step in steps if step.random and moves_pixels(step)), None)


def following(
    before: Pipeline,
    steps: Sequence[Step],
    inputs: Sequence[str],
    outputs: Sequence[str],
    followers: Followers,
) -> tuple[Pipeline, list[Slot]]:
    """With the targets through the image's steps, and what those steps must wait for."""
    if "image" not in inputs or "image" not in outputs:
        return before, []
    pipeline, after = before, list[Slot]()
    guide = _guide(followers) if any(map(looks_at_mask, steps)) else None
    for name in sorted(followers.keys() - set(outputs), key=lambda name: (name != guide, name)):
        follower = followers[name]
        if isinstance(decode := steps[0].op, Decode):
            pipeline = _fitted_again(pipeline, follower, decode)
        if not (own := followed(steps, follower, chooses=name == guide)):
            continue
        if isinstance(follower.target, Matrix):
            pipeline = _with_size(pipeline, follower)
        pipeline = pipeline.mapped([name], inferred_over(pipeline, own, [name]), [name], after)
        if isinstance(follower.target, Matrix):
            pipeline = _then(pipeline, name, WithoutSize())
        if name == guide:
            after = [pipeline.slots[name]]
    return pipeline, after


def _guide(followers: Followers) -> str | None:
    return next((name for name, each in followers.items() if isinstance(each.target, Mask)), None)


def _with_size(pipeline: Pipeline, follower: Follower) -> Pipeline:
    """A matrix as it is on the way. Past a cache, say, only the image still knows the size."""
    node = pipeline.maker_of(follower.name)
    if not (node and isinstance(node.steps[-1].op, WithoutSize)):
        return _with_size(_fitted(pipeline, follower), follower)
    return pipeline.with_slots({follower.name: node.inputs[0]})


def _fitted_again(pipeline: Pipeline, follower: Follower, decode: Decode) -> Pipeline:
    """A user's Decode replaces the source's, and may give another size."""
    image, nodes = _stored(pipeline, "image")[0], list(pipeline.nodes)
    for number, node in enumerate(nodes):
        step = node.steps[0]
        if (
            isinstance(step, FittingStep)
            and node.inputs[0] == image
            and step.decode
            and step.op is follower.target
        ):
            nodes[number] = replace(node, steps=(replace(step, decode=decode),))
    return Pipeline(pipeline.source, nodes, pipeline.slots)


def refitted(pipeline: Pipeline, followers: Followers) -> Pipeline:
    """With the sizes checked again, after users' code has made the image or the targets anew."""
    for name, follower in followers.items():
        if not isinstance(follower.target, Matrix):
            if not is_image(pipeline.columns[name]) or not is_image(pipeline.columns["image"]):
                raise DataError(
                    f"{name!r} is a target, so it and 'image' must stay images. Name other output_columns"
                )
            pipeline = _fitted(pipeline, follower)
    return pipeline
