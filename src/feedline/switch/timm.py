"""The steps that timm's `create_transform` adds to torchvision's."""

import math
from typing import Any

from feedline import transforms as ours
from feedline.steps.step import Operation
from feedline.switch.forms import NotTranslatedError


def step_for(step: Any, *, on_pil: bool) -> Operation:
    match type(step).__name__, on_pil:
        case "RandomResizedCropAndInterpolation", True:
            filters = (
                step.interpolation if isinstance(step.interpolation, tuple | list) else [step.interpolation]
            )
            crops = [ours.RandomResizedCrop(step.size, step.scale, step.ratio, each) for each in filters]
            return ours.RandomChoice(crops) if len(crops) > 1 else crops[0]
        case "RandAugment", True:
            return _rand_augment(step)
        case "RandomErasing", False if step.min_count == step.max_count == 1 and not step.rand_color:
            scale, ratio = (step.min_area, step.max_area), [*map(math.exp, step.log_aspect_ratio)]
            return ours.RandomErasing(step.probability, scale, ratio, "random" if step.per_pixel else 0)
    raise NotTranslatedError("feedline has no kernel for it")


def _rand_augment(step: Any) -> Operation:
    """Back to the text that it was made from."""
    from timm.data import auto_augment

    first, names = step.ops[0], [getattr(each, "name", None) for each in step.ops]
    is_increasing = names == auto_augment._RAND_INCREASING_TRANSFORMS
    if not (is_increasing or names == auto_augment._RAND_TRANSFORMS) or step.choice_weights is not None:
        raise NotTranslatedError("it has a list of operations, or weights, of its own")
    settings = [(each.prob, each.magnitude, each.hparams, each.kwargs) for each in step.ops]
    if settings.count(settings[0]) < len(settings) or first.hparams.get("translate_pct", 0.45) != 0.45:
        raise NotTranslatedError("its operations have settings of their own")
    sections = {
        "m": first.magnitude,
        "n": step.num_layers,
        "p": first.prob,
        "mstd": min(first.magnitude_std, 101),
        "mmax": first.magnitude_max or 0,
        "inc": int(is_increasing),
    }
    config = "-".join(["rand", *(f"{key}{value}" for key, value in sections.items())])
    resample = first.kwargs["resample"]
    interpolation = "random" if resample == auto_augment._RANDOM_INTERPOLATION else resample
    return ours.TimmRandAugment(config, interpolation, first.kwargs["fillcolor"])
