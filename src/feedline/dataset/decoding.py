"""The Decode that a source adds by itself, which a user's own Decode replaces."""

from collections.abc import Sequence

from feedline.plan.pipeline import Pipeline
from feedline.steps.step import Place, Step
from feedline.transforms.decoding import Decode

_KEY = 0


def with_decoding(pipeline: Pipeline, name: str, decode: Decode | None = None) -> Pipeline:
    return pipeline.then(name, decode or Decode(), Place(_KEY, f"decoding {name!r}"))


def is_sources_decoding(step: Step) -> bool:
    return isinstance(step.op, Decode) and step.place.key == _KEY


def is_plain_decoding(step: Step) -> bool:
    """Whether it is a source's own, or says no more than that."""
    return is_sources_decoding(step) or step.op == Decode()


def ready_for(steps: Sequence[Step], pipeline: Pipeline, names: Sequence[str]) -> Pipeline:
    """If the steps begin with Decode, the columns as bytes again, so that its options have their effect."""
    if not isinstance(steps[0].op, Decode):
        return pipeline
    encoded = {
        node.outputs[0]: node.inputs[0]
        for node in pipeline.nodes
        if len(node.inputs) == 1 and [*map(is_plain_decoding, node.steps)] == [True]
    }
    slots = {
        name: encoded.get(slot, slot) if name in names else slot for name, slot in pipeline.slots.items()
    }
    return Pipeline(pipeline.source, pipeline.nodes, slots)
