"""The Decode that a source adds by itself, which a user's own Decode replaces."""

from collections.abc import Sequence
from dataclasses import replace

from feedline.plan.pipeline import Pipeline
from feedline.steps.step import Place, Step
from feedline.steps.transform import VectorisedStep
from feedline.transforms.decoding import Decode


def with_decoding(pipeline: Pipeline, name: str) -> Pipeline:
    step, specs = VectorisedStep(Place(0, f"decoding {name!r}"), Decode()), (pipeline.columns[name],)
    return pipeline.mapped([name], [replace(step, inputs=specs, outputs=step.outputs_for(specs))], [name])


def ready_for(steps: Sequence[Step], pipeline: Pipeline, names: Sequence[str]) -> Pipeline:
    """If the steps begin with Decode, the columns as bytes again, so that its options have their effect."""
    if not isinstance(steps[0].op, Decode):
        return pipeline
    encoded = {
        node.outputs[0]: node.inputs[0]
        for node in pipeline.nodes
        if len(node.inputs) == 1 and [step.op for step in node.steps] == [Decode()]
    }
    slots = {
        name: encoded.get(slot, slot) if name in names else slot for name, slot in pipeline.slots.items()
    }
    return Pipeline(pipeline.source, pipeline.nodes, slots)
