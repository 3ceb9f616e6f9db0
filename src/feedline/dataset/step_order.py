"""Steps that run where they stand, but do not do there what their user will have meant."""

from collections.abc import Sequence

from feedline.core.errors import warn
from feedline.plan.pipeline import Pipeline
from feedline.steps.step import Step
from feedline.targets.dicts import ListingStep
from feedline.targets.following import Followers
from feedline.targets.objects import MovingStep
from feedline.transforms.conversion import ConvertImageDtype, Normalize, Rescale, ToTensor
from feedline.transforms.geometry.resizing import Letterbox
from feedline.transforms.objects import SanitizeBoundingBoxes
from feedline.transforms.partners.mosaic import MosaicTile

_GREY = 114


def warn_of_order(
    before: Pipeline, steps: Sequence[Step], inputs: Sequence[str], followers: Followers
) -> None:
    """`steps` are inferred, and about to be mapped over `inputs`."""
    own = [each for step in steps for each in step.within()]
    for number, step in enumerate(own):
        op = step.op
        if isinstance(op, Letterbox | MosaicTile) and op.fill == _GREY and step.inputs[0].dtype.kind == "f":
            earlier = [*_steps_of(before, inputs[0]), *own[:number]]
            if any(
                isinstance(each.op, ToTensor | Normalize | Rescale | ConvertImageDtype) for each in earlier
            ):
                warn(
                    f"{step.place.title}: its fill of {_GREY} is grey among pixels from 0 to 255, but these have "
                    "been scaled. Put it before the step that scales them, or pass a fill that suits them"
                )
        elif isinstance(op, SanitizeBoundingBoxes) and op.min_visibility:
            names = followers if "image" in inputs else inputs
            if any(_forgets_moves(_steps_of(before, name)) for name in names):
                warn(
                    f"{step.place.title}: min_visibility cannot see what was cut off before a function made the "
                    "objects anew. Put it before that function"
                )


def _steps_of(pipeline: Pipeline, name: str) -> list[Step]:
    steps = pipeline.lineage(name, 0).steps if len(pipeline) else ()
    return [each for step in steps for each in step.within()]


def _forgets_moves(steps: Sequence[Step]) -> bool:
    """Whether objects were made into dicts after a move whose losses no step had looked at."""
    unseen = False
    for step in steps:
        if unseen and isinstance(step, ListingStep):
            return True
        looks = isinstance(step.op, SanitizeBoundingBoxes) and step.op.min_visibility
        unseen = isinstance(step, MovingStep) or (unseen and not looks)
    return False
