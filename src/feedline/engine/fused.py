"""The stages that decode, move, convert and erase in one pass."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from feedline.batch.calls import Calls
from feedline.batch.column import Column
from feedline.batch.context import BatchContext
from feedline.batch.lazy import ByteRanges, Files, Gather, ImageViews, RaggedImages
from feedline.core.errors import DataError, RowError, renumber_errors
from feedline.core.spec import Array, Spec, resize_spec
from feedline.engine.output_writer import KERNEL_DTYPES, Copy, Lut, OutputWriter
from feedline.engine.windows import RoiPlan, list_areas
from feedline.io.decoder import BatchDecoder, split_by_pixels
from feedline.io.seek_index import SeekIndex
from feedline.kernels.compiling import background
from feedline.ops.branching import Branching
from feedline.ops.conversion import Normalize
from feedline.ops.decoding import ENCODED, Decode
from feedline.ops.geometric import Geometric, trace_step
from feedline.ops.image import Erasing
from feedline.ops.moves import ResizeMove, draw_moves
from feedline.ops.step import Specs, Stage, Step, infer_chain, no_example, run_chain
from feedline.ops.transform import BatchedStep


@dataclass(frozen=True)
class OnePass(Stage):
    """Steps on one column that kernels run together."""

    steps: tuple[Step, ...]

    def plan(
        self, column: Column, context: BatchContext, calls: Calls, is_transient: bool = False
    ) -> Column | None:
        """Add the calls that fill the output, and return it. No pixel is read. None if that cannot be done.

        A transient output need last only for its own row's calls, so its rows may share memory.
        """
        return None

    def explain(self) -> list[str]:
        return [f"fused: {' > '.join(repr(step.op) for step in self.steps)}"]

    @property
    def results(self) -> list[Specs]:
        return [self.steps[-1].outputs]


@dataclass(frozen=True)
class ChainedStages(OnePass):
    """Stages on images of one size, which each image goes through in turn while it is in the CPU's cache."""

    stages: tuple[OnePass, ...]

    def explain(self) -> list[str]:
        return [line for stage in self.stages for line in stage.explain()]

    @functools.cached_property
    def heading(self) -> str:
        return " + ".join(stage.heading for stage in self.stages)

    @property
    def results(self) -> list[Specs]:
        return [specs for stage in self.stages for specs in stage.results]

    def plan(
        self, column: Column, context: BatchContext, calls: Calls, is_transient: bool = False
    ) -> Column | None:
        for stage in self.stages:
            if not (
                isinstance(column.values, np.ndarray | Gather)
                and (
                    output := stage.plan(column, context, calls, is_transient or stage is not self.stages[-1])
                )
            ):
                return None
            calls.keep(column := output)
        return column

    def run(self, columns: Sequence[Column], context: BatchContext) -> Sequence[Column]:
        try:
            output = self.plan(columns[0], context, calls := Calls(len(context)))
        except DataError:  # which the stages will word
            output = None
        if not output:
            return run_chain(self.stages, columns, context)
        calls.run()
        return [output]


@dataclass(frozen=True)
class FusedStage(OnePass):
    """Geometric steps go into a `RoiPlan` and pointwise steps into a `Lut`, and one kernel then writes the batch.

    Pixels that are not uint8 have no `Lut`, so they are only moved, given another layout and normalised.
    Input that the kernels cannot take goes through the steps one by one, which also words any error.
    """

    steps: tuple[BatchedStep, ...]
    exact: bool
    is_edited: bool
    """Whether a pixel program comes next, which is quickest on planes."""
    _conversions: dict[Spec, Lut | Copy | None] = field(default_factory=dict, compare=False, kw_only=True)

    def __post_init__(self) -> None:
        dtype = KERNEL_DTYPES.get(self.steps[-1].outputs[0].dtype.itemsize, np.uint8).__name__
        if any(_resizes(step) and step.inputs[0].dtype == np.uint8 for step in self.steps):
            background.schedule_compile("resize.resample")
        if self._resizes_floats:
            background.schedule_compile("any_dtype.resize((float32")
        else:
            kernel = "paint.paint" if self._input_dtype == np.uint8 else "any_dtype.copy"
            background.schedule_compile(f"{kernel}(({dtype}")

    def run(self, columns: Sequence[Column], context: BatchContext) -> Sequence[Column]:
        (column,) = columns
        with context.error_context(self.steps[0].id.title):
            if not isinstance(column.values, Gather | Files | ByteRanges | RaggedImages):
                column = column.load(context.buffers)
            try:
                output = self._run_fused(column, context)
            except RowError as error:
                culprit = np.array([error.row])
                run_chain(self.steps, [column.take(culprit)], context.take(culprit))
                raise
        return [output] if output else run_chain(self.steps, [column], context)

    def _run_fused(self, column: Column, context: BatchContext) -> Column | None:
        """Return the output, or None if the kernels cannot take this input."""
        roi, spec = RoiPlan.from_column(column, self._input_dtype)
        if not (roi and (writer := self.make_writer(spec, context))):
            return None
        needed = self.plan_moves(roi, context)
        for rows in _split_rows(roi.windows) if len(roi.windows) > 1 else [slice(None)]:
            writer.add(roi, rows, sources := needed[rows], calls := Calls(len(sources)))
            calls.run()
        return writer.finish()

    def plan(
        self, column: Column, context: BatchContext, calls: Calls, is_transient: bool = False
    ) -> Column | None:
        roi, spec = RoiPlan.from_column(column, self._input_dtype)
        if not (roi and (writer := self.make_writer(spec, context))):
            return None
        needed = self.plan_moves(roi, context)
        if not roi.size:
            return None
        writer.add(roi, slice(None), needed, calls, is_transient)
        return writer.finish()

    def plan_moves(self, roi: RoiPlan, context: BatchContext) -> ImageViews:
        """Draw every step's moves into `roi`, and return what they need of the source images."""
        for step in self.steps:
            if isinstance(step.op, Geometric):
                for move in draw_moves(step.op, context.draws(step.id.key), roi.height, roi.width):
                    roi.apply(move, self._resizes_floats and step is self.steps[-1])
        return roi.trace_back()

    def make_writer(self, spec: Spec, context: BatchContext) -> OutputWriter | None:
        """Return the writer of one batch, or None if a step refuses such pixels."""
        key = resize_spec(spec, None, None)
        if key not in self._conversions:
            try:
                self._conversions[key] = self._make_conversion(key)
            except DataError:
                self._conversions[key] = None
        if not (conversion := self._conversions[key]):
            return None
        return OutputWriter(conversion, self._erasing_steps, context, self._only_moves, self.is_edited)

    def _make_conversion(self, spec: Spec) -> Lut | Copy:
        if spec.dtype == np.uint8:
            return Lut.from_steps(self.steps, spec, self.exact)
        last = infer_chain(self.steps, (spec,), no_example)[-1]
        normalize = last.op if isinstance(last.op, Normalize) else None
        return Copy(resize_spec(last.outputs[0], None, None), normalize)

    @functools.cached_property
    def _input_dtype(self) -> np.dtype[Any]:
        return np.dtype(np.uint8) if isinstance(self.steps[0].op, Decode) else self.steps[0].inputs[0].dtype

    @functools.cached_property
    def _resizes_floats(self) -> bool:
        """Whether its last move is a resize, of pixels that are floats by then."""
        return _resizes(self.steps[-1]) and self.steps[-1].inputs[0].dtype != np.uint8

    @functools.cached_property
    def _only_moves(self) -> bool:
        """Whether it only moves uint8 pixels."""
        return self._input_dtype == np.uint8 and all(
            isinstance(step.op, Geometric | Decode) for step in self.steps
        )

    @functools.cached_property
    def _erasing_steps(self) -> list[BatchedStep]:
        return [step for step in self.steps if isinstance(step.op, Erasing)]


@dataclass(frozen=True)
class DecodingStage(FusedStage):
    """A `FusedStage` that begins with a `Decode`, which decodes just the window that the other steps keep."""

    decode: Decode
    index: SeekIndex | None
    hands_on: bool
    """Whether a built-in step comes next, which may take the pixels where they were decoded."""

    def explain(self) -> list[str]:
        return super().explain() + ([f"  {self.index.describe()}"] if self.index else [])

    def _run_fused(self, column: Column, context: BatchContext) -> Column | None:
        if len(self.steps) == 1 and not self.hands_on:
            return self._decode_whole(column, context) if _is_encoded(column) else None
        outputs = self.decode_stages([self], column, context)
        return outputs[0] if outputs else None

    def decode_stages(
        self, stages: Sequence[FusedStage], column: Column, context: BatchContext
    ) -> list[Column] | None:
        """Decode the files once, and return what each stage makes of them. None if the kernels cannot take them."""
        spec = self.decode.spec(ENCODED)
        writers = [writer for stage in stages if (writer := stage.make_writer(spec, context))]
        if len(writers) < len(stages) or not _is_encoded(column):
            return None
        for rows, contents in column.read_groups(context.buffers):
            with renumber_errors(rows):
                self._decode_chunk(contents, stages, writers, context.part(rows.start, rows.stop))
        return [writer.finish() for writer in writers]

    def _decode_chunk(
        self,
        contents: ByteRanges,
        stages: Sequence[FusedStage],
        writers: Sequence[OutputWriter],
        context: BatchContext,
    ) -> None:
        decoder = BatchDecoder(contents, self.decode._decoding, self.index)
        size, channels = (decoder.heights, decoder.widths), self.decode._decoding.channels
        rois = [RoiPlan(ImageViews.virtual(len(context), *size, channels), *size) for _ in stages]
        needs = [stage.plan_moves(roi, context) for stage, roi in zip(stages, rois, strict=True)]
        windows = functools.reduce(_unite_windows, (needed.windows() for needed in needs))
        is_transient = all(roi.has_layers or roi.size for roi in rois)
        # JPEGs are then decoded one at a time, and only the results pile up, so splitting would save no memory.
        is_streamed = decoder.has_only_jpegs and all(
            roi.size or (roi.has_layers and writer.defers(roi))
            for roi, writer in zip(rois, writers, strict=True)
        )
        layers = [windows, *(layer for roi in rois for layer in roi.windows)]
        for rows in [slice(0, len(context))] if is_streamed else _split_rows(layers):
            calls = Calls(rows.stop - rows.start)
            decoded = decoder.plan(
                range(rows.start, rows.stop), windows[rows], context.buffers, calls, is_transient
            )
            for writer, roi, needed in zip(writers, rois, needs, strict=True):
                writer.add(roi, rows, needed[rows].rebase(decoded, windows[rows]), calls)
            calls.run()
        _report(decoder, context)

    def _decode_whole(self, column: Column, context: BatchContext) -> Column:
        images = []
        for rows, contents in column.read_groups(context.buffers):
            with renumber_errors(rows):
                decoder = BatchDecoder(contents, self.decode._decoding, self.index)
                images += decoder.decode_all(context.buffers)
            _report(decoder, context.part(rows.start, rows.stop))
        return Column(images, "HWC", owned=True)


@dataclass(frozen=True)
class SharedDecodingStage(Stage):
    """A `Decode` and then `Views`, from one decoding of the window that holds every view.

    Input that the kernels cannot take goes through the two in turn.
    """

    decoding: DecodingStage
    views: Branching
    first_stages: tuple[FusedStage, ...]
    """The stage that each view begins with."""

    @property
    def results(self) -> list[Specs]:
        return self.views.results

    def explain(self) -> list[str]:
        heading, *rest = self.decoding.explain()
        return [f"{heading}, of only what the views show", *rest, *self.views.explain()]

    def run(self, columns: Sequence[Column], context: BatchContext) -> Sequence[Column]:
        try:
            views = self.decoding.decode_stages(self.first_stages, columns[0], context)
        except RowError:
            views = None  # the steps by themselves say which one failed
        if views is None:
            return run_chain([self.decoding, self.views], columns, context)
        chains = zip(self.views.chains, views, strict=True)
        outputs = [output for chain, view in chains for output in run_chain(chain[1:], [view], context)]
        with context.error_context(self.views.id.title):
            return [output.to_numpy() for output in outputs]


def _resizes(step: Step) -> bool:
    return any(isinstance(move, ResizeMove) for move in trace_step(step))


def _unite_windows(first: Array, second: Array) -> Array:
    """Return the smallest windows that hold both."""
    start = np.minimum(first[:, :2], second[:, :2])
    stop = np.maximum(first[:, :2] + first[:, 2:], second[:, :2] + second[:, 2:])
    return np.hstack([start, stop - start])


def _split_rows(layers: Sequence[Array]) -> Iterator[slice]:
    """Split a batch into runs of rows whose pixels are few enough to hold, going by each row's largest window."""
    return split_by_pixels(
        [*map(max, *map(list_areas, layers))] if len(layers) > 1 else list_areas(layers[0])
    )


def _report(decoder: BatchDecoder, context: BatchContext) -> None:
    context.counts.update(decoder.counts)
    for row, message in decoder.warnings.items():
        context.warn(row, message)


def _is_encoded(column: Column) -> bool:
    if isinstance(column.values, list):
        return all(column.spec(row) == ENCODED for row in range(len(column)))
    return isinstance(column.values, Files | ByteRanges)
