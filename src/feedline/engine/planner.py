"""The rules that rewrite a chain of steps into fused stages."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from feedline.core.errors import DataError
from feedline.core.spec import image_axes, is_fixed, is_image
from feedline.engine.cropped_reads import CroppedRead
from feedline.engine.fused import ChainedStages, DecodingStage, FusedStage, SharedDecodingStage
from feedline.engine.output_writer import KERNEL_DTYPES
from feedline.engine.pixel_program import PixelProgramStage, is_made_of_edits, join_pixel_ops
from feedline.engine.source import Options
from feedline.engine.windows import is_pixels
from feedline.ops.arguments import NEAREST_FILTERS, OVERSHOOTING_FILTERS
from feedline.ops.branching import Branching, RoutedStep
from feedline.ops.color import RGB, Grayscale
from feedline.ops.containers import ByEpoch, Views
from feedline.ops.conversion import Identity, Normalize, PILToTensor, ToDtype
from feedline.ops.decoding import ENCODED, Decode
from feedline.ops.following import list_reference_kinds
from feedline.ops.geometric import Geometric, trace_step
from feedline.ops.image import Erasing, LayoutTransform, Pointwise
from feedline.ops.moves import Move, PadMove, ResizeMove, SamplingMove
from feedline.ops.pixel_ops import PixelOp
from feedline.ops.python import PythonRun, PythonStep
from feedline.ops.step import Stage, Step, infer_chain, no_example
from feedline.ops.transform import BatchedStep

Match: TypeAlias = tuple[Stage, int] | None
"""A stage, and how many steps it stands for."""


def plan_stages(steps: Sequence[Step], options: Options) -> list[Stage]:
    """Rewrite a chain of steps into stages. The first rule that matches the start of what is left makes the next."""
    rules = (
        _group_python,
        _plan_by_epoch,
        join_pixel_ops,
        _enter_branches,
        _share_decoding,
        _crop_while_reading,
        _fuse_image_steps,
    )
    stages, steps = [], _reorder(steps) if options.fuse else steps
    while steps:
        matches = (rule(steps, options) for rule in rules)
        stage, count = next(filter(None, matches), (steps[0], 1))
        stages.append(stage)
        steps = steps[count:]
    chained: list[Stage] = []
    for can_chain, group in itertools.groupby(stages, _can_chain):
        run: tuple[Any, ...] = tuple(group)
        inner = tuple(step for stage in run if can_chain for step in stage.steps)
        chained += [ChainedStages(inner, run)] if can_chain and len(run) > 1 else run
    return chained


def _can_chain(stage: Stage) -> bool:
    """Whether a stage is of kernels alone, and takes and gives one size. So no stage that decodes is."""
    if not isinstance(stage, FusedStage | PixelProgramStage):
        return False
    return is_fixed(stage.steps[0].inputs[0]) and is_fixed(stage.steps[-1].outputs[0])


def _group_python(steps: Sequence[Step], options: Options) -> Match:
    """Join neighbouring steps of Python, so that each sample goes through them all in turn."""
    leading = itertools.takewhile(lambda step: isinstance(step, PythonStep), steps)
    run = tuple(step for step in leading if isinstance(step, PythonStep))
    return (PythonRun(run), len(run)) if run else None


def _plan_by_epoch(steps: Sequence[Step], options: Options) -> Match:
    """Plan the built-in steps round a `ByEpoch` with each of its branches, since a whole batch takes one."""
    before = tuple(itertools.takewhile(_is_plain, steps))
    if not (
        options.fuse and len(before) < len(steps) and isinstance(routed := steps[len(before)], RoutedStep)
    ):
        return None
    after = tuple(itertools.takewhile(_is_plain, steps[len(before) + 1 :]))
    if not (isinstance(routed.op, ByEpoch) and routed.inputs and (before or after)):
        return None
    try:  # a branch may give one size where the whole does not
        branches = tuple(
            (
                *before,
                *branch,
                *infer_chain(after, branch[-1].outputs if branch else routed.inputs, no_example),
            )
            for branch in routed.branches
        )
    except DataError:  # which is for that branch's epochs to raise
        return None
    count = len(before) + 1 + len(after)
    whole = replace(routed, branches=branches, inputs=steps[0].inputs, outputs=steps[count - 1].outputs)
    stage, _ = _enter_branches([whole, *steps[count:]], options) or (whole, 1)
    return stage, count


def _is_plain(step: Step) -> bool:
    return isinstance(step, BatchedStep) and not step.runs_python


def _enter_branches(steps: Sequence[Step], options: Options) -> Match:
    """Plan each branch of a container."""
    if not isinstance(step := steps[0], Branching):
        return None
    inner_options = replace(options, exact=options.exact or len(steps) > 1 or step.repeats)
    return step.plan_branches(lambda branch: plan_stages(branch, inner_options)), 1


def _share_decoding(steps: Sequence[Step], options: Options) -> Match:
    """Join a `Decode` to the `Views` after it, so that one window serves every view."""
    if len(steps) < 2 or not isinstance(steps[1].op, Views):
        return None
    decoding, _ = _fuse_image_steps(steps, options) or (None, 0)
    views, _ = _enter_branches(steps[1:], options) or (None, 0)
    if not (isinstance(decoding, DecodingStage) and isinstance(views, Branching)):
        return None
    firsts = tuple(chain[0] for chain in views.chains if chain and isinstance(chain[0], FusedStage))
    return (SharedDecodingStage(decoding, views, firsts), 2) if len(firsts) == len(views.chains) else None


def _crop_while_reading(steps: Sequence[Step], options: Options) -> Match:
    """Join the reading of raw images or of masks to the crop after it."""
    matches = options.fuse and len(steps) > 1 and CroppedRead.matches(*steps[:2])
    return (CroppedRead(tuple(steps[:2])), 2) if matches else None


def _fuse_image_steps(steps: Sequence[Step], options: Options) -> Match:
    """Join the longest run of steps that one pass of the image kernel can do."""
    first, op = steps[0].inputs[0], steps[0].op
    decode = op if isinstance(op, Decode) and op.mode != "raw" and first == ENCODED else None
    if not options.fuse or not (decode or (is_image(first) and first.dtype.itemsize in KERNEL_DTYPES)):
        return None
    run: list[BatchedStep] = []
    can_fuse = _can_fuse if decode or is_pixels(first) else _can_fuse_any_dtype
    for step in steps:
        if not (isinstance(step, BatchedStep) and step.built_in and len(step.inputs) == 1):
            break
        if not can_fuse(step, run):
            run += [step] if _can_resize_floats(step, run) else []
            break
        run.append(step)
    if not run:
        return None
    later = steps[len(run) :]
    exact, is_edited = options.exact or bool(later), any(map(is_made_of_edits, later[:1]))
    if not decode:
        return FusedStage(tuple(run), exact, is_edited), len(run)
    # Random steps mean training, and windows are many to an image. Either way these files will be read again.
    index = options.seek_index if any(step.random or list_reference_kinds(step) for step in steps) else None
    hands_on = is_edited or (later[0].built_in if later else options.takes_views)
    return DecodingStage(tuple(run), exact, is_edited, decode, index, hands_on), len(run)


def _can_fuse(step: BatchedStep, run: Sequence[BatchedStep]) -> bool:
    """Whether a step can join a run. The kernels decode, move, convert and erase in that order; others must commute."""
    op, before = step.op, [earlier.op for earlier in run]
    if isinstance(op, Decode):
        return not run and step.inputs[0] == ENCODED
    if isinstance(op, Geometric):
        converted = any(isinstance(earlier, Pointwise) for earlier in before)
        erased = any(isinstance(earlier, Erasing) for earlier in before)
        return not erased and all(_can_view(move, converted) for move in trace_step(step))
    if isinstance(op, Erasing):
        return not _is_noisy(step) or step.inputs[0].dtype == np.float32
    return isinstance(op, Pointwise) and not any(map(_is_noisy, run))


def _can_fuse_any_dtype(step: BatchedStep, run: Sequence[BatchedStep]) -> bool:
    """Do as `_can_fuse` does, for pixels that are not uint8. They take one border at most, and `Normalize` last."""
    if not step.inputs[0].dtype.isnative or any(isinstance(earlier.op, Normalize) for earlier in run):
        return False
    if isinstance(step.op, Geometric):
        moves = [move for earlier in (*run, step) for move in trace_step(earlier)]
        return (
            not any(isinstance(move, ResizeMove | SamplingMove) for move in moves) and _count_pads(moves) <= 1
        )
    if isinstance(step.op, Normalize):
        return bool(step.inputs[0].dtype == np.float32)
    return isinstance(step.op, LayoutTransform)


def _can_resize_floats(step: BatchedStep, run: Sequence[BatchedStep]) -> bool:
    """Whether a step ends with a resize of float32, which the kernel that writes the run can make."""
    if not (moves := trace_step(step)) or step.inputs[0].dtype != np.float32:
        return False
    *first, last = moves
    if not isinstance(last, ResizeMove) or last.filter in NEAREST_FILTERS:
        return False
    if any(isinstance(earlier.op, Erasing) for earlier in run):
        return False
    has_lut = bool(run) and run[0].inputs[0].dtype != np.float32
    is_plain = has_lut or not any(
        isinstance(earlier.op, Normalize) or _count_pads(trace_step(earlier)) for earlier in run
    )
    return is_plain and all(_can_view(move, True) for move in first)


def _count_pads(moves: Sequence[Move]) -> int:
    return sum(isinstance(move, PadMove) for move in moves)


def _can_view(move: Move, is_converted: bool) -> bool:
    """Whether views can make a move. Padding and resizing make new values, so cannot follow a conversion."""
    if isinstance(move, ResizeMove):
        return not is_converted and move.filter not in OVERSHOOTING_FILTERS
    return not (isinstance(move, SamplingMove) or (is_converted and isinstance(move, PadMove)))


def _is_noisy(step: BatchedStep) -> bool:
    return isinstance(step.op, Erasing) and step.op._get_fill(step.inputs[0]) is None


def _reorder(steps: Sequence[Step]) -> list[Step]:
    """Drop steps that do nothing, and put `ToImage` after the geometry and colour that follow, so that more fuses."""
    reordered: list[Step] = []
    for step in steps:
        if (
            reordered
            and reordered[-1].built_in
            and not reordered[-1].gives_user_objects(False)
            and _does_nothing(step)
        ):
            continue
        if reordered and _can_wait(reordered[-1]) and _takes_any_layout(step):
            first = step.infer(reordered[-1].inputs, no_example)
            reordered[-1:] = first, reordered[-1].infer(first.outputs, no_example)
        else:
            reordered.append(step)
    return reordered


def _is_on_known_image(step: Step) -> bool:
    """Whether a step's input is fully known. After users' code, the channels and dtype are only the first row's."""
    spec, *others = step.inputs
    return step.built_in and not others and spec.layout is not None and image_axes(spec)[2] is not None


def _does_nothing(step: Step) -> bool:
    idles = isinstance(step.op, Identity | PILToTensor | ToDtype | RGB) and step.inputs == step.outputs
    return idles and _is_on_known_image(step)


def _can_wait(step: Step) -> bool:
    keeps_values = (isinstance(step.op, PILToTensor) and _is_on_known_image(step)) or _does_nothing(step)
    return keeps_values and step.inputs[0].dtype == np.uint8 and not isinstance(step.op, RGB)


def _takes_any_layout(step: Step) -> bool:
    return all(
        isinstance(inner, RoutedStep)
        or (inner.built_in and isinstance(inner.op, Geometric | PixelOp | Grayscale))
        for inner in step.iter_steps()
    )
