"""A source and the steps mapped over it, as a graph from which only the wanted columns are computed."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from feedline.batch.column import Column
from feedline.batch.context import BatchContext
from feedline.core.errors import DataError
from feedline.core.spec import Array, Spec, unify_specs
from feedline.engine.chunking import ChunkedReader, may_be_large
from feedline.engine.fused import FusedStage
from feedline.engine.planner import plan_stages
from feedline.engine.probe import Probe, spread_rows
from feedline.engine.source import Lineage, Options, Reader, RemoteFile, Source, describe_random
from feedline.engine.wrappers import Concatenated, Joined, Selected, Wrapper
from feedline.io import codecs
from feedline.ops.decoding import ENCODED, Decode
from feedline.ops.step import Stage, Step, StepId, run_chain
from feedline.ops.transform import BatchedStep, Transform

_ROWS_SAMPLED = 32

Slot: TypeAlias = str | int
"""A value that is never overwritten: a column of the source by name, or an output of a node by number."""


@dataclass(frozen=True)
class Node:
    """A chain of steps, from some values to others."""

    inputs: tuple[Slot, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Slot, ...]
    after: tuple[Slot, ...] = ()
    """Values that must be computed first, because a crop here follows what was chosen from them."""

    def get_input(self, output: Slot) -> Slot:
        """Return the input that an output is chiefly computed from."""
        paired = len(self.inputs) == len(self.outputs)
        return self.inputs[self.outputs.index(output) if paired else self.steps[0].primary_input]


class Pipeline(Wrapper):
    """An immutable graph of steps over a source. `slots` says which value each column stands for.

    It is itself a source, so that a cache, a selection or a mosaic can wrap it.
    """

    def __init__(
        self, source: Source, nodes: Sequence[Node] = (), slots: Mapping[str, Slot] | None = None
    ) -> None:
        super().__init__(source)
        self.nodes = tuple(nodes)
        self.slots: Mapping[str, Slot] = {name: name for name in source.columns} if slots is None else slots
        self.specs: dict[Slot, Spec] = dict(source.columns.items())
        for node in nodes:
            self.specs.update(zip(node.outputs, node.steps[-1].outputs, strict=True))
        self.columns = {name: self.specs[slot] for name, slot in self.slots.items()}

    def lineage(self, name: str, row: int) -> Lineage:
        stored, path = self.trace(name)
        earlier = self.source.lineage(stored, row)
        return earlier._replace(steps=earlier.steps + tuple(step for node, _ in path for step in node.steps))

    def trace(self, name: str) -> tuple[str, list[tuple[Node, int]]]:
        """Return the source's column that a column comes from, and each node since with its output on that path."""
        slot, path = self.slots[name], list[tuple[Node, int]]()
        for node in reversed(self.nodes):
            if slot in node.outputs:
                path.insert(0, (node, node.outputs.index(slot)))
                slot = node.get_input(slot)
        return str(slot), path

    @property
    def steps(self) -> list[Step]:
        return [step for node in self.nodes for step in node.steps]

    @property
    def runs_python(self) -> bool:
        return self.source.runs_python or any(step.runs_python for step in self.steps)

    def find_random(self) -> str | None:
        return self.source.find_random() or next(
            (describe_random(step) for step in self.steps if step.random), None
        )

    def map(
        self, inputs: Sequence[str], steps: Sequence[Step], outputs: Sequence[str], after: Sequence[Slot] = ()
    ) -> "Pipeline":
        """Add inferred steps on some columns. The outputs replace the columns of those names, or follow the rest."""
        return self.map_slots([self.slots[name] for name in inputs], steps, outputs, after)

    def map_slots(
        self,
        inputs: Sequence[Slot],
        steps: Sequence[Step],
        outputs: Sequence[str],
        after: Sequence[Slot] = (),
    ) -> "Pipeline":
        """Add inferred steps on some values, which need not be columns any longer."""
        output_slots = self.allocate_slots(len(outputs))
        node = Node(tuple(inputs), tuple(steps), output_slots, tuple(after))
        slots = {**self.slots, **dict(zip(outputs, output_slots, strict=True))}
        return Pipeline(self.source, (*self.nodes, node), slots)

    def allocate_slots(self, count: int) -> tuple[Slot, ...]:
        """Return slots that no node uses yet."""
        last = max((slot for node in self.nodes for slot in node.outputs if isinstance(slot, int)), default=0)
        return tuple(range(last + 1, last + 1 + count))

    def then(self, name: str, op: Transform, step_id: StepId) -> "Pipeline":
        """Add a step on one column that no user mapped, and that draws nothing."""
        step, specs = BatchedStep(step_id, op), (self.columns[name],)
        return self.map([name], [replace(step, inputs=specs, outputs=step.infer_outputs(specs))], [name])

    def get_producer(self, name: str) -> Node | None:
        """Return the node that computes a column, or None if it is the source's own."""
        return next((node for node in self.nodes if self.slots[name] in node.outputs), None)

    def with_slots(self, slots: Mapping[str, Slot]) -> "Pipeline":
        """Add columns, or let them stand for other values."""
        return Pipeline(self.source, self.nodes, {**self.slots, **slots})

    def rename(self, names: Mapping[str, str]) -> "Pipeline":
        return Pipeline(
            self.source, self.nodes, {names.get(old, old): slot for old, slot in self.slots.items()}
        )

    def keep(self, names: Sequence[str]) -> "Pipeline":
        """Keep only these columns, and the nodes that they need."""
        slots = {name: self.slots[name] for name in names}
        needed, nodes = set(slots.values()), []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                needed.update(node.inputs + node.after)
                nodes.append(node)
        return Pipeline(self.source, nodes[::-1], slots)

    def select(self, indices: Array) -> "Pipeline":
        """Select rows. That is done before the steps, so that later steps still fuse, unless one uses the index."""
        if self._uses_index:
            return Pipeline(Selected(self, indices))
        return Pipeline(Selected(self.source, indices), self.nodes, self.slots)

    def concat(self, other: "Pipeline", columns: Mapping[str, Spec]) -> "Pipeline":
        """Append another pipeline's rows. Steps that both have stay outside, where later steps can fuse with them."""
        if (self.nodes, self.slots) == (other.nodes, other.slots) and not self._uses_index:
            covering = {
                name: unify_specs(self.source.columns[name], other.source.columns[name])
                for name in self._source_columns
            }
            if all(covering.values()):
                specs = {name: spec for name, spec in covering.items() if spec}
                return Pipeline(Concatenated([self.source, other.source], specs), self.nodes, self.slots)
        return Pipeline(Concatenated([self, other], columns))

    def join(self, table: Source) -> "Pipeline":
        """Add a table's columns, in place of any with their names."""
        inner = {}
        for name in table.columns:
            inner[name] = name
            while inner[name] in self.source.columns or list(inner.values()).count(inner[name]) > 1:
                inner[name] += "'"  # earlier steps still read the column that it replaces
        renamed = Pipeline(table, slots={slot: name for name, slot in inner.items()})
        return Pipeline(Joined(self.source, renamed), self.nodes, {**self.slots, **inner})

    def reader(self, names: Sequence[str], options: Options) -> Reader:
        return _PipelineReader(self.keep(names), options)

    def remote_files(self, names: Sequence[str], indices: Array) -> list[RemoteFile]:
        return super().remote_files(self.keep(names)._source_columns, indices)

    @property
    def _uses_index(self) -> bool:
        return any(step.uses_index for step in self.steps)

    @property
    def uses(self) -> Counter[Slot]:
        """How often each value is read, by a step or as a column."""
        return Counter(
            [*(slot for node in self.nodes for slot in node.inputs + node.after), *self.slots.values()]
        )

    @property
    def _source_columns(self) -> list[str]:
        uses = self.uses
        return [name for name in self.source.columns if uses[name]]


class _PipelineReader:
    """A pipeline, planned: each node's steps have become stages."""

    def __init__(self, pipeline: Pipeline, options: Options) -> None:
        self._slots, self._uses = pipeline.slots, pipeline.uses
        nodes = join_chains(pipeline.nodes, self._uses)
        stepped_on = {slot for node in nodes for slot in node.inputs}
        floats = {name for name, spec in pipeline.source.columns.items() if spec.dtype.kind == "f"}

        def options_for(slots: set[Slot] | set[str]) -> Options:
            return replace(options, exact=options.exact or not stepped_on.isdisjoint(slots))

        self._source = pipeline.source.reader(pipeline._source_columns, options_for(floats))
        self._chains: list[tuple[Node, Sequence[Stage]]] = [
            (node, plan_stages(node.steps, options_for(set(node.outputs)))) for node in nodes
        ]
        self._bit_depths = {
            node.outputs: _BitDepth(Pipeline(pipeline.source, pipeline.nodes, {"files": node.inputs[0]}))
            for node in nodes
            if node.steps[0].inputs == (ENCODED,) and isinstance(node.steps[0].op, Decode)
        }
        self._chunked = self._plan_chunks(pipeline.source.columns)

    def _plan_chunks(self, columns: Mapping[str, Spec]) -> ChunkedReader | None:
        """Return a reader in chunks, if a large image may be read or computed only to be held between steps."""
        origins: dict[Slot, set[str]] = {name: {name} for name in columns}
        # Files that several steps read are read once, in pieces.
        large = {name for name, spec in columns.items() if spec == ENCODED and self._uses[name] > 1}
        takes_views = True
        for node, stages in self._chains:
            read = set[str]().union(*(origins[slot] for slot in node.inputs))
            origins.update(dict.fromkeys(node.outputs, read))
            *between, last = (specs for stage in stages for specs in stage.results)
            held = [spec for specs in between for spec in specs]
            held += [
                spec
                for slot, spec in zip(node.outputs, last, strict=True)
                if slot not in self._slots.values()
            ]
            holds_large = any(map(may_be_large, held))
            if holds_large or any(
                None in columns[name].shape and may_be_large(columns[name]) for name in read
            ):
                large |= read
                loads = not (isinstance(stages[0], FusedStage) or columns.keys().isdisjoint(node.inputs))
                takes_views &= not (holds_large or loads)
        images = {
            name: spec
            for name, spec in columns.items()
            if name in large and (spec == ENCODED or may_be_large(spec))
        }
        return ChunkedReader(self._source, self._run, images, takes_views) if images else None

    def __call__(self, context: BatchContext) -> dict[str, Column]:
        if self._chunked and len(context) > 1:
            return self._chunked(context)
        return self._run(self._source(context), context)

    def _run(self, read: dict[str, Column], context: BatchContext) -> dict[str, Column]:
        values: dict[Slot, Column] = {name: read.pop(name) for name in list(read)}
        for node, stages in self._chains:
            inputs = [self._take_value(values, slot) for slot in node.inputs]
            depth = self._bit_depths.get(node.outputs)
            outputs = run_chain(
                stages, inputs, replace(context, fills_range=depth.fills_range) if depth else context
            )
            values.update(zip(node.outputs, outputs, strict=True))
        return {name: self._take_value(values, slot) for name, slot in self._slots.items()}

    def _take_value(self, values: dict[Slot, Column], slot: Slot) -> Column:
        """Return a value for one of its readers. Only a sole reader may write to it."""
        return values.pop(slot) if self._uses[slot] == 1 else replace(values[slot], owned=False)

    def explain(self) -> list[str]:
        lines = self._source.explain()
        for node, stages in self._chains:
            lines += [line for stage in stages for line in stage.explain()]
            for name, slot in self._slots.items():
                if slot in node.outputs:
                    lines.append(f"  gives {name} ({node.steps[-1].outputs[node.outputs.index(slot)]})")
        return lines


def join_chains(nodes: Sequence[Node], uses: Counter[Slot]) -> list[Node]:
    """Join each node to the one that alone takes all its outputs, so that their steps can fuse."""
    by_outputs: dict[tuple[Slot, ...], Node] = {}
    for node in nodes:
        if node.inputs in by_outputs and all(uses[slot] == 1 for slot in node.inputs):
            before = by_outputs.pop(node.inputs)
            node = Node(before.inputs, before.steps + node.steps, node.outputs, before.after + node.after)
        by_outputs[node.outputs] = node
    return list(by_outputs.values())


class _BitDepth:
    """Decides whether the 16-bit files of a one-column source use their whole range.

    One file cannot tell a dark photo from a 12-bit scan, but a sample of them can. None is read until that is asked.
    """

    def __init__(self, files: Source) -> None:
        self._files = files

    def fills_range(self) -> bool:
        """Whether images with a narrow range are exceptions, so that the highest 8 bits suit the column."""
        return self._is_mostly_wide

    @functools.cached_property
    def _is_mostly_wide(self) -> bool:
        probe = Probe(self._files, list(self._files.columns))
        kinds = Counter(
            probe.scan(spread_rows(len(self._files), _ROWS_SAMPLED), self._classify, skips=DataError)
        )
        return kinds["narrow"] <= max(kinds["wide"] - 1, min(kinds.total() - kinds["narrow"], 1))

    @staticmethod
    def _classify(columns: list[Column], context: BatchContext) -> str:
        contents: Any = columns[0].load(context.buffers).values
        content, warnings = bytes(contents[0]), list[str]()
        with codecs.open_image(content, codecs.DecodeOptions()) as image:
            if not codecs.is_16_bit(image, content):
                return "8 bits"
            codecs.decode_view(content, codecs.DecodeOptions(), warnings.append)
        return "narrow" if warnings else "wide"
