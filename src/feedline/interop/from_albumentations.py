"""`T.from_albumentations`: its containers and box filters, and what stays in Python."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import albumentations as A

from feedline.core.errors import warn
from feedline.interop.albumentations_ops import Needs, translate_transform
from feedline.interop.albumentations_step import BOX_FILTERS, AlbumentationsStep, FixedAlbumentationsStep
from feedline.ops import public as ours
from feedline.ops.geometric import Geometric
from feedline.ops.python import JointLambda
from feedline.ops.step import Operation
from feedline.ops.value import get_arguments

_VERSION = "2.0.8"
_NEVER_DRAW = {"FromFloat", "InvertImg", "Normalize", "Pad", "Resize", "ToFloat", "ToRGB", "ToTensorV2"}


def translate(pipeline: Any) -> Operation:
    """Translate each step that has an equivalent, and wrap each of the others to run in Python."""
    if not isinstance(pipeline, A.BasicTransform | A.BaseCompose):
        raise TypeError(f"from_albumentations takes an A.Compose or one transform, not {pipeline!r:.80}")
    if not hasattr(pipeline, "set_random_state"):
        raise ValueError(
            f"Albumentations {A.__version__} cannot be seeded. Install albumentations=={_VERSION}"
        )
    translator = _Translator().enter(pipeline)
    if A.__version__ != _VERSION:
        warn(
            f"Only the steps of Albumentations {_VERSION} are translated. Those of {A.__version__} run in Python"
        )
    if A.__version__ != _VERSION or translator.additional_targets:
        return ours.Compose(translator.keep_in_python(pipeline, forced=False))
    steps = translator.translate(pipeline, forced=False)
    steps += translator.filter_boxes() * (not translator.checks_each_step or pipeline.p < 1)
    return ours.Compose(_advance_layout(steps) or [ours.Identity()])


@dataclass(frozen=True)
class _Translator:
    """Translates the steps of one `Compose`, whose settings hold for all that is nested in it."""

    bbox_params: Any = None
    keypoint_params: Any = None
    additional_targets: Mapping[str, str] = field(default_factory=dict)
    is_fixed: bool = False
    """Whether the user has declared it with `fl.not_random`."""

    def enter(self, step: Any) -> "_Translator":
        """Take on a container's settings, unless one further out has given them."""
        params = {name: processor.params for name, processor in getattr(step, "processors", {}).items()}
        return _Translator(
            self.bbox_params or params.get("bboxes"),
            self.keypoint_params or params.get("keypoints"),
            self.additional_targets or dict(step._additional_targets),
            self.is_fixed or getattr(step, "random", True) is False,
        )

    @property
    def checks_each_step(self) -> bool:
        return bool(self.bbox_params and self.bbox_params.check_each_transform)

    def translate(self, step: Any, *, forced: bool) -> list[Operation]:
        """Return our steps for one of theirs. If it is `forced`, as in a `OneOf`, its own `p` seldom counts."""
        forced = forced and not isinstance(step, A.SomeOf) and (step.p > 0 or isinstance(step, A.BaseCompose))
        prob = 1.0 if forced else step.p
        match type(step):
            case A.OneOrOther:  # whose `p` chooses
                return self._choose([step.transforms[0], step.transforms[-1]], [step.p, 1 - step.p])
            case _ if prob <= 0:
                return []
            case A.Compose | A.Sequential:
                steps = [*self.enter(step)._translate_sequence(step.transforms)]
            case A.OneOf:
                steps = self._choose(step.transforms, step.transforms_ps)
            case A.SomeOf if step.n and step.transforms:
                items = [_join([*self._translate_sequence([item])]) for item in step.transforms]
                steps = [ours.RandomSubset(items, step.n, step.replace)]
            case _:
                needs = Needs(boxes=bool(self.bbox_params), keypoints=bool(self.keypoint_params))
                if (native := translate_transform(step, needs)) is None:
                    return self.keep_in_python(step, forced=forced)
                steps = native
        return _apply_with(prob, steps)

    def keep_in_python(self, step: Any, *, forced: bool) -> list[Operation]:
        """Return a step that calls theirs. It is given the targets, unless it is known to leave them alone."""
        step, prob = copy.deepcopy(step), 1.0 if forced else step.p
        is_its_own = type(step).__module__.startswith("albumentations.")
        is_fixed = self.enter(step).is_fixed or (
            is_its_own and prob >= 1 and type(step).__name__ in _NEVER_DRAW
        )
        wrap = FixedAlbumentationsStep if is_fixed else AlbumentationsStep
        if is_its_own and isinstance(step, A.ImageOnlyTransform):
            step.p = 1.0  # so that only the samples that it changes leave the fused steps
            return _apply_with(prob, [ours.KeepsGeometry([ours.Lambda(wrap(step))])])
        step.p = prob
        return [JointLambda(wrap(step, self.bbox_params, self.keypoint_params, self.additional_targets))]

    def filter_boxes(self) -> list[Operation]:
        """Return the step that removes what `BboxParams` would, if that is anything."""
        area, visibility, width, height, aspect = (
            getattr(self.bbox_params, name, 0) or 0 for name in BOX_FILTERS
        )
        if not (area or visibility or width or height or aspect):
            return []
        return [
            ours.SanitizeBoundingBoxes(
                (height, width), area, "default", visibility, aspect or None, reset_visibility=True
            )
        ]

    def _translate_sequence(self, transforms: Sequence[Any]) -> Iterator[Operation]:
        """Albumentations filters boxes after every step, which after the first matters only if the step moves them."""
        for index, transform in enumerate(transforms):
            yield from (steps := self.translate(transform, forced=False))
            if self.checks_each_step and (index == 0 or any(map(_may_move, steps))):
                yield from self.filter_boxes()

    def _choose(self, transforms: Sequence[Any], weights: Sequence[float]) -> list[Operation]:
        choices = [_join(self.translate(transform, forced=True)) for transform in transforms]
        return [ours.RandomChoice(choices, weights)] if len(choices) > 1 else choices


def _join(steps: Sequence[Operation]) -> Operation:
    return steps[0] if len(steps) == 1 else ours.Compose(steps) if steps else ours.Identity()


def _apply_with(prob: float, steps: list[Operation]) -> list[Operation]:
    """Return steps that apply these with a probability. A lone step that has its own `prob` needs no container."""
    if prob >= 1 or not steps:
        return steps
    if len(steps) == 1 and "prob" in (arguments := get_arguments(steps[0])):
        return [type(steps[0])(**arguments | {"prob": arguments["prob"] * prob})]
    return [ours.RandomApply(steps, prob)]


def _may_move(step: Operation) -> bool:
    return isinstance(step, Geometric) or any(map(_may_move, getattr(step, "transforms", ())))


def _may_run_python(step: Operation) -> bool:
    return isinstance(step, ours.Lambda) or any(map(_may_run_python, getattr(step, "transforms", ())))


def _advance_layout(steps: list[Operation]) -> list[Operation]:
    """Move a final change to CHW up to the `Normalize`, with which it fuses. Our steps take either layout."""
    if steps[-1:] != [ours.PILToTensor()]:
        return steps
    for index in reversed(range(len(steps) - 1)):
        if isinstance(steps[index], ours.Normalize):
            return [*steps[: index + 1], steps[-1], *steps[index + 1 : -1]]
        if _may_run_python(steps[index]):
            break
    return steps
