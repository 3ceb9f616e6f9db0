"""Translating the transforms of torchvision and timm. A subclass is never translated, as it could do anything."""

import dataclasses
import enum
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from feedline import transforms as ours
from feedline.batch.tensors import as_tensor
from feedline.core.spec import Array
from feedline.ops.step import Operation

_RESIZING = {"Resize", "RandomResizedCrop", "RandomResize", "RandomShortestSize", "ScaleJitter"}
_CUTTING = {
    *("CenterCrop", "RandomCrop", "RandomIoUCrop", "RandomResizedCrop"),
    *("ElasticTransform", "RandomAffine", "RandomPerspective", "RandomRotation"),
}
_MOVING = _RESIZING | _CUTTING | {"Pad", "RandomHorizontalFlip", "RandomVerticalFlip", "RandomZoomOut"}
_POLICIES = {"AugMix", "AutoAugment", "RandAugment", "TrivialAugmentWide"}
_ON_LEVELS = _POLICIES | {
    *("ColorJitter", "GaussianBlur", "Grayscale", "RandomAdjustSharpness", "RandomAutocontrast", "RGB"),
    *("RandomChannelPermutation", "RandomEqualize", "RandomGrayscale", "RandomInvert"),
    *("RandomPhotometricDistort", "RandomPosterize", "RandomSolarize"),
}
_ON_TENSORS = {"Normalize", "RandomErasing"}
_ON_BOXES = {"ClampBoundingBoxes", "ConvertBoundingBoxFormat", "SanitizeBoundingBoxes"}
_CONTAINERS = {"RandomApply", "RandomChoice", "RandomOrder"}
_METHODS = "__call__", "forward", "transform", "make_params", "get_params"
_ATTRIBUTES = {"prob": "p", "weights": "p", "sampler_options": "options"}


class NotTranslatedError(Exception):
    """Says why something cannot be shown to equal what feedline would do."""


class Form(enum.Enum):
    PIL = "a PIL image"
    TENSOR = "a plain tensor"
    IMAGE = "a tv_tensors.Image"
    ARRAY = "an array"

    def of(self, pixels: Array) -> Any:
        """`pixels` are HWC for a PIL image, and are not copied for the others."""
        if self is Form.PIL:
            return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
        if self is Form.IMAGE:
            from torchvision import tv_tensors

            return as_tensor(pixels).as_subclass(tv_tensors.Image)
        return as_tensor(pixels) if self is Form.TENSOR else pixels


@dataclass(frozen=True)
class Unchanged:
    """A step of Python, which is given its image as torchvision would give it."""

    step: Callable[[Any], Any]
    form: Form

    def __call__(self, image: Array) -> Any:
        return self.step(self.form.of(np.array(image)))

    @property
    def __name__(self) -> str:
        return name_of(self.step)


def form_of(image: object) -> Form | None:
    """If it is an image that translation can go on from."""
    if isinstance(image, Image.Image):
        return Form.PIL if image.mode in ("L", "RGB") else None
    if isinstance(image, torch.Tensor) and image.ndim == 3 and image.dtype in (torch.uint8, torch.float32):
        return Form.TENSOR if type(image) is torch.Tensor else Form.IMAGE
    return None


def is_patched(function: object) -> bool:
    """Whether it was written outside the libraries that are translated. `functools.wraps` does not hide this."""
    module = getattr(function, "__globals__", {}).get("__name__", "")
    return module.partition(".")[0] not in ("torch", "torchvision", "timm")


def name_of(step: object) -> str:
    return getattr(step, "__name__", type(step).__name__)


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


_TO_FORM = {"ToTensor": Form.TENSOR, "PILToTensor": Form.TENSOR, "ToImage": Form.IMAGE}


@dataclass(frozen=True)
class Translation:
    """Our steps so far, and what torchvision would hold after its own."""

    steps: tuple[Operation, ...] = ()
    form: Form = Form.PIL
    dtype: torch.dtype = torch.uint8
    is_planar: bool = False
    """Steps take either layout and fuse best before a change of it, so that waits until it is needed."""
    targets: frozenset[str] = frozenset()
    """Of "boxes" and "masks", those that go with the image."""
    mask_dtype: torch.dtype | None = None
    keeps_empty_boxes: bool = False
    resizes: bool = False
    is_pure: bool = False
    """Whether the targets have lost their types."""

    def then(self, *steps: Operation, **changes: Any) -> "Translation":
        return replace(self, steps=(*self.steps, *steps), **changes)

    def laid_out(self) -> "Translation":
        is_due = self.form in (Form.TENSOR, Form.IMAGE) and not self.is_planar
        return self.then(ours.PILToTensor(), is_planar=True) if is_due else self


def library_of(step: object) -> str | None:
    """ "torchvision" or "timm", if the step is one of theirs and nothing has been patched into it."""
    package, _, rest = type(step).__module__.partition(".")
    if (package, rest.partition(".")[0]) not in {("torchvision", "transforms"), ("timm", "data")}:
        return None
    has_hooks = any(getattr(step, name, None) for name in ("_forward_hooks", "_forward_pre_hooks"))
    is_changed = any(
        name in vars(step) or (hasattr(step, name) and is_patched(getattr(step, name))) for name in _METHODS
    )
    return None if has_hooks or is_changed else package


def in_sequence(transform: Any) -> Iterator[Any]:
    """The steps of plain compositions and of a model's presets."""
    name = library_of(transform) and type(transform).__name__
    if name == "Compose" or type(transform) is torch.nn.Sequential:
        yield from (
            step for part in getattr(transform, "transforms", transform) for step in in_sequence(part)
        )
    elif name in ("ImageClassification", "ObjectDetection", "SemanticSegmentation"):
        yield from _preset(transform)
    elif transform is not None:
        yield transform


def _preset(preset: Any) -> Iterator[Any]:
    from torchvision.transforms import v2

    if size := getattr(preset, "resize_size", None):
        yield v2.Resize(size, preset.interpolation, antialias=preset.antialias)
    if size := getattr(preset, "crop_size", None):
        yield v2.CenterCrop(size)
    yield from (v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True))
    if hasattr(preset, "mean"):
        yield v2.Normalize(preset.mean, preset.std)
    yield v2.ToPureTensor()


def translated(so_far: Translation, step: Any) -> Translation:
    """With one more step."""
    try:
        if so_far.is_pure and so_far.targets:
            raise NotTranslatedError("it comes after ToPureTensor, which hides the targets from it")
        if (library := library_of(step)) is None:
            raise NotTranslatedError("it is your own code")
        if library == "timm":
            return _of_timm(so_far, step)
        if so_far.targets and ".v2." not in type(step).__module__:
            raise NotTranslatedError("it takes no targets")
        return _of_torchvision(so_far, type(step).__name__, step)
    except NotTranslatedError as error:
        raise NotTranslatedError(f"{name_of(step)}: {error}") from None
    except (TypeError, ValueError) as error:
        raise NotTranslatedError(f"{name_of(step)}: our step refuses its arguments ({error})") from None


def _of_timm(so_far: Translation, step: Any) -> Translation:
    if (name := type(step).__name__) in ("MaybeToTensor", "MaybePILToTensor"):
        return _converted(so_far, name.removeprefix("Maybe")) if so_far.form is Form.PIL else so_far
    return so_far.then(step_for(step, on_pil=so_far.form is Form.PIL))


def _of_torchvision(so_far: Translation, name: str, step: Any) -> Translation:
    if name in _TO_FORM:
        return _converted(so_far, name)
    if name in ("ToDtype", "ConvertImageDtype"):
        return _cast(so_far, step)
    if name == "ToPureTensor":
        return replace(so_far, form=Form.PIL if so_far.form is Form.PIL else Form.TENSOR, is_pure=True)
    if name == "Identity":
        return so_far
    if name in _CONTAINERS:
        return _container(so_far, name, step)
    if name not in _MOVING | _ON_LEVELS | _ON_TENSORS | _ON_BOXES:
        raise NotTranslatedError(
            "it is your own code" if name == "Lambda" else "feedline has no kernel for it"
        )
    if name in _ON_LEVELS and so_far.dtype != torch.uint8:
        raise NotTranslatedError("feedline has no kernel for it on floats. Put it before ToTensor or ToDtype")
    if name in _ON_TENSORS and (
        so_far.form is Form.PIL or (name == "Normalize" and so_far.dtype == torch.uint8)
    ):
        raise NotTranslatedError(f"it does not take {so_far.form.value} of uint8")
    if (name in _POLICIES and so_far.targets) or (name in _ON_BOXES and "boxes" not in so_far.targets):
        raise NotTranslatedError("it does not take these targets")
    keeps_empty = name != "SanitizeBoundingBoxes" and (so_far.keeps_empty_boxes or name in _CUTTING)
    made = getattr(ours, name)(**_arguments(so_far, name, step))
    return so_far.then(made, keeps_empty_boxes=keeps_empty, resizes=so_far.resizes or name in _RESIZING)


def _converted(so_far: Translation, name: str) -> Translation:
    if so_far.form is not Form.PIL:
        if name != "ToImage":
            raise NotTranslatedError("the image is a tensor already")
    elif name == "ToTensor":
        if torch.get_default_dtype() != torch.float32:
            raise NotTranslatedError("torch's default dtype is not float32")
        so_far = so_far.then(ours.ToTensor(), dtype=torch.float32, is_planar=True)
    return replace(so_far, form=_TO_FORM[name])


def _cast(so_far: Translation, step: Any) -> Translation:
    from torchvision import tv_tensors

    if so_far.form is Form.PIL:
        raise NotTranslatedError("it does not take a PIL image")
    if isinstance(dtype := step.dtype, dict):
        if "boxes" in so_far.targets and _by_type(dtype, tv_tensors.BoundingBoxes) is not None:
            raise NotTranslatedError("it casts the boxes")
        if "masks" in so_far.targets:
            so_far = replace(so_far, mask_dtype=_by_type(dtype, tv_tensors.Mask) or so_far.mask_dtype)
        dtype = _by_type(dtype, _type_of(so_far.form))
    if dtype in (None, so_far.dtype):
        return so_far
    if not getattr(step, "scale", True):
        return so_far.then(ours.TypeCast(dtype), dtype=dtype)
    if (so_far.dtype, dtype) == (torch.uint8, torch.float32):
        return so_far.then(ours.ToTensor(), dtype=dtype, is_planar=True)
    return so_far.then(ours.ToDtype(dtype, scale=True), dtype=dtype)


def _container(so_far: Translation, name: str, step: Any) -> Translation:
    """Its branches must leave the image in the form in which they found it."""
    start, branches, after = replace(so_far, steps=()), [], so_far
    for branch in step.transforms:
        end = start
        for each in in_sequence(branch):
            end = translated(end, each)
        if replace(end, steps=(), keeps_empty_boxes=start.keeps_empty_boxes, resizes=start.resizes) != start:
            raise NotTranslatedError("it may or may not convert the image")
        branches.append(end.steps[0] if len(end.steps) == 1 else ours.Compose(end.steps or [ours.Identity()]))
        keeps_empty, resizes = after.keeps_empty_boxes or end.keeps_empty_boxes, after.resizes or end.resizes
        after = replace(after, keeps_empty_boxes=keeps_empty, resizes=resizes)
    return after.then(getattr(ours, name)(branches, *([] if name == "RandomOrder" else [_plain(step.p)])))


def _arguments(so_far: Translation, name: str, step: Any) -> dict[str, Any]:
    """Ours have torchvision's names, and it keeps most as they were given."""
    attributes = {
        each.name: _ATTRIBUTES.get(each.name, each.name) for each in dataclasses.fields(getattr(ours, name))
    }
    given = {
        argument: _plain(getattr(step, own)) for argument, own in attributes.items() if hasattr(step, own)
    }
    if name in _RESIZING:
        is_smooth = given.pop("antialias")
        if so_far.form is not Form.PIL and not _is_as_pillow(so_far, step, given["interpolation"], is_smooth):
            raise NotTranslatedError("with these settings, torch resizes a tensor otherwise than Pillow")
    if name == "Resize" and isinstance(given["size"], list) and len(given["size"]) == 1:
        (given["size"],) = given["size"]
    if name == "RandomCrop" and hasattr(step, "_fill") and given["padding"]:
        left, right, top, bottom = given["padding"]
        given["padding"] = left, top, right, bottom
    if name == "ColorJitter":
        given = {argument: value or 0 for argument, value in given.items()}
    if name == "RandomErasing":
        given["value"] = "random" if given["value"] is None else _alone(given["value"])
    if given.get("fill") is not None:
        given["fill"] = _fill(so_far, getattr(step, "_fill", {"others": given["fill"]}))
    return given


def _is_as_pillow(so_far: Translation, step: Any, interpolation: str, is_smooth: bool) -> bool:
    """Nearest-exact breaks ties otherwise, and version 1 clips bytes once, not after each axis. Only a plain Resize
    would show either."""
    is_random = type(step).__name__ != "Resize"
    if interpolation in ("nearest", "nearest-exact"):
        return is_random and interpolation == "nearest-exact"
    clips_once = so_far.dtype == torch.uint8 and ".v2." not in type(step).__module__
    return is_smooth and (is_random or interpolation == "bilinear" or not clips_once)


def _fill(so_far: Translation, fills: dict[Any, Any]) -> Any:
    """Unlike ours, a plain fill of torchvision's is for masks too."""
    image = _alone(_plain(_by_type(fills, _type_of(so_far.form))) or 0)
    if "masks" not in so_far.targets:
        return image
    from torchvision import tv_tensors

    mask = _alone(_by_type(fills, tv_tensors.Mask) or 0)
    if mask and "boxes" in so_far.targets:
        raise NotTranslatedError("it would fill the objects' masks")
    return {"image": image, "mask": mask}


def _type_of(form: Form) -> type:
    from torchvision import tv_tensors

    return {Form.PIL: Image.Image, Form.TENSOR: torch.Tensor, Form.IMAGE: tv_tensors.Image}[form]  # type: ignore[no-any-return]


def _by_type(choices: dict[Any, Any], kind: type) -> Any:
    return choices.get(kind, choices.get("others"))


def _alone(value: Any) -> Any:
    return value[0] if isinstance(value, Sequence) and len(value) == 1 else value


def _plain(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.value
    return value.tolist() if isinstance(value, torch.Tensor) else value
