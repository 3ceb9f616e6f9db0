"""Translating the transforms of torchvision and timm. A subclass is never translated, as it could do anything.

A geometric or colour transform needs no entry here: it is translated if ours has its name and takes all its arguments.
"""

import dataclasses
import enum
import inspect
import math
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from feedline.interop.pillow_releases import PillowResize, rounds_blends
from feedline.ops import public as ours
from feedline.ops.geometric import Geometric
from feedline.ops.pixel_ops import PixelOp
from feedline.ops.policies import Policy
from feedline.ops.step import Operation
from feedline.ops.torchvision_adapter import Form

_KNOWN_VERSIONS = {"torchvision": ((0, 19), (0, 29)), "timm": ((0, 9), (1, 1))}
_RANGES = "degrees", "scale", "shear", "sigma", "brightness", "contrast", "saturation", "hue"
_DIFFER_ON_TENSORS = ours.ColorJitter, ours.GaussianBlur, ours.RandomAffine, ours.RandomRotation
"""Those whose arithmetic on tensors is several levels from Pillow's, and whose ranges may hold just one value."""
_DIFFER_ON_NEW_PILLOW = ours.ColorJitter, ours.RandomAdjustSharpness, ours.RandomAutocontrast
_FORM_AFTER = {"ToTensor": Form.TENSOR, "PILToTensor": Form.TENSOR, "ToImage": Form.IMAGE}
_NEED_UINT8 = (PixelOp, ours.Grayscale, ours.RGB)
_NEED_TENSORS = (ours.Normalize, ours.RandomErasing)
_NEED_BOXES = (ours.ClampBoundingBoxes, ours.ConvertBoundingBoxFormat, ours.SanitizeBoundingBoxes)
_KEEP_WHOLE_IMAGE = (
    *(ours.Pad, ours.RandomHorizontalFlip, ours.RandomVerticalFlip, ours.RandomZoomOut),
    *(ours.RandomResize, ours.RandomShortestSize, ours.Resize, ours.ScaleJitter),
)
"""Any other geometric transform is taken to be able to cut a box out of the image."""
_PATCHABLE_METHODS = "__call__", "forward", "transform", "make_params", "get_params"
_ATTRIBUTE_BY_ARGUMENT = {"prob": "p", "sampler_options": "options"}
"""Where torchvision keeps one of our arguments, if not under its own name."""


class NotTranslatedError(Exception):
    """Something cannot be shown to equal what feedline would do. The message says why."""


@dataclass(frozen=True)
class Translation:
    """Our steps so far, and the state that torchvision's sample would be in after its own."""

    steps: tuple[Operation, ...] = ()
    form: Form = Form.PIL
    dtype: torch.dtype = torch.uint8
    is_planar: bool = False
    """Whether our steps give CHW yet. They take either layout and fuse best in HWC, so the change is put off."""
    targets: frozenset[str] = frozenset()
    """Which of "boxes" and "masks" go with the image."""
    mask_dtype: torch.dtype | None = None
    keeps_empty_boxes: bool = False
    """Whether torchvision may still hold boxes that have left the image, which feedline drops at once."""
    resizes: bool = False
    is_pure: bool = False
    """Whether `ToPureTensor` has stripped the targets of their types."""

    is_strict: bool = False
    """Whether steps that draw nothing must give torchvision's very pixels, and not Pillow's for a tensor."""

    def extend(self, *steps: Operation, **changes: Any) -> "Translation":
        return replace(self, steps=(*self.steps, *steps), **changes)

    def finish_layout(self) -> "Translation":
        """Add the change to CHW that has been put off, if torchvision would hold a tensor by now."""
        is_due = self.form in (Form.TENSOR, Form.IMAGE) and not self.is_planar
        return self.extend(ours.PILToTensor(), is_planar=True) if is_due else self


def translate_step(state: Translation, step: Any) -> Translation:
    """Return the translation with one more step, or raise `NotTranslatedError`."""
    try:
        if state.is_pure and state.targets:
            raise NotTranslatedError("it comes after ToPureTensor, which hides the targets from it")
        if (library := find_library(step)) is None:
            raise NotTranslatedError("it is your own code")
        _check_version(library)
        if library == "timm":
            return _translate_timm(state, step)
        if state.targets and not _is_v2(step):
            raise NotTranslatedError("it takes no targets")
        return _translate_torchvision(state, step)
    except NotTranslatedError as error:
        raise NotTranslatedError(f"{get_callable_name(step)}: {error}") from None
    except (TypeError, ValueError) as error:
        raise NotTranslatedError(
            f"{get_callable_name(step)}: our step refuses its arguments ({error})"
        ) from None


def flatten_steps(transform: Any) -> Iterator[Any]:
    """Yield a transform's steps in order, taking apart plain compositions and a model's presets."""
    name = type(transform).__name__ if find_library(transform) else None
    if name == "Compose" or type(transform) is torch.nn.Sequential:
        for part in getattr(transform, "transforms", transform):
            yield from flatten_steps(part)
    elif name in ("ImageClassification", "ObjectDetection", "SemanticSegmentation"):
        yield from _expand_preset(transform)
    elif transform is not None:
        yield transform


def is_patched(function: object) -> bool:
    """Whether a function was written outside torch, torchvision and timm. `functools.wraps` does not hide this."""
    module = getattr(function, "__globals__", {}).get("__name__", "")
    return module.partition(".")[0] not in ("torch", "torchvision", "timm")


def get_callable_name(step: object) -> str:
    """Return the name of a function, or of any other object's class."""
    return getattr(step, "__name__", type(step).__name__)


def find_library(step: object) -> str | None:
    """Return "torchvision" or "timm" if the step is one of theirs, with no hooks or patched methods."""
    package, _, submodule = type(step).__module__.partition(".")
    if (package, submodule.partition(".")[0]) not in {("torchvision", "transforms"), ("timm", "data")}:
        return None
    has_hooks = any(getattr(step, name, None) for name in ("_forward_hooks", "_forward_pre_hooks"))
    has_patches = any(
        name in vars(step) or (hasattr(step, name) and is_patched(getattr(step, name)))
        for name in _PATCHABLE_METHODS
    )
    return None if has_hooks or has_patches else package


def _check_version(library: str) -> None:
    """Refuse a release that we have not compared with, since transforms change their meaning between them."""
    version = sys.modules[library].__version__
    oldest, newest = _KNOWN_VERSIONS[library]
    if not oldest <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= newest:
        raise NotTranslatedError(f"feedline has not been compared with {library} {version}")


def _expand_preset(preset: Any) -> Iterator[Any]:
    from torchvision.transforms import v2

    if size := getattr(preset, "resize_size", None):
        yield v2.Resize(size, preset.interpolation, antialias=preset.antialias)
    if size := getattr(preset, "crop_size", None):
        yield v2.CenterCrop(size)
    yield from (v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True))
    if hasattr(preset, "mean"):
        yield v2.Normalize(preset.mean, preset.std)
    yield v2.ToPureTensor()


def _translate_torchvision(state: Translation, step: Any) -> Translation:
    match name := type(step).__name__:
        case "ToTensor" | "PILToTensor" | "ToImage":
            return _translate_conversion(state, name)
        case "ToDtype" | "ConvertImageDtype":
            return _translate_cast(state, step)
        case "RandomApply" | "RandomChoice" | "RandomOrder":
            return _translate_container(state, name, step)
        case "ToPureTensor":
            return replace(state, form=Form.PIL if state.form is Form.PIL else Form.TENSOR, is_pure=True)
        case "Identity":
            return state
        case "Lambda":
            raise NotTranslatedError("it is your own code")
    cls: Any = getattr(ours, name, object)
    if not issubclass(cls, (Geometric, *_NEED_UINT8, *_NEED_TENSORS, *_NEED_BOXES)):
        raise NotTranslatedError("feedline has no kernel for it")
    _check_input(state, cls)
    may_cut_boxes = issubclass(cls, Geometric) and cls not in _KEEP_WHOLE_IMAGE
    arguments = _translate_arguments(state, cls, step)
    if state.is_strict and state.form is not Form.PIL and cls in _DIFFER_ON_TENSORS and _is_fixed(arguments):
        raise NotTranslatedError("on a tensor, torch computes it otherwise than Pillow")
    is_rounded_anew = state.is_strict and cls in _DIFFER_ON_NEW_PILLOW and rounds_blends()
    if is_rounded_anew and arguments.get("prob", 1) == 1 and _is_fixed(arguments):
        raise NotTranslatedError("this release of Pillow rounds it otherwise than feedline")
    follows_pillow = state.is_strict and state.form is Form.PIL and cls is ours.Resize
    return state.extend(
        (PillowResize if follows_pillow else cls)(**arguments),
        keeps_empty_boxes=cls is not ours.SanitizeBoundingBoxes
        and (state.keeps_empty_boxes or may_cut_boxes),
        resizes=state.resizes or hasattr(step, "antialias"),
    )


def _is_fixed(arguments: dict[str, Any]) -> bool:
    """Return whether a step with these arguments does the same to every image."""
    ranges = (np.ravel(arguments.get(name) or 0) for name in _RANGES)
    return not any(arguments.get("translate") or ()) and all(
        (ends[::2] == ends[1::2]).all() for ends in ranges
    )


def _check_input(state: Translation, cls: type) -> None:
    """Raise unless both libraries' transforms of this name take the sample as it now is."""
    is_uint8 = state.dtype == torch.uint8
    if issubclass(cls, _NEED_UINT8) and not is_uint8:
        raise NotTranslatedError("feedline has no kernel for it on floats. Put it before ToTensor or ToDtype")
    if (cls in _NEED_TENSORS and state.form is Form.PIL) or (cls is ours.Normalize and is_uint8):
        raise NotTranslatedError(f"it does not take {state.form.value} of uint8")
    if (issubclass(cls, Policy) and state.targets) or (cls in _NEED_BOXES and "boxes" not in state.targets):
        raise NotTranslatedError("it does not take these targets")


def _translate_arguments(state: Translation, cls: type[Operation], step: Any) -> dict[str, Any]:
    """Read our arguments from the step's attributes. They have torchvision's names, and it keeps most as given."""
    attributes = {
        field.name: _ATTRIBUTE_BY_ARGUMENT.get(field.name, field.name) for field in dataclasses.fields(cls)
    }
    arguments = {
        name: _to_python(getattr(step, key)) for name, key in attributes.items() if hasattr(step, key)
    }
    for name in inspect.signature(type(step)).parameters:
        if cls._aliases.get(name, name) not in arguments:
            raise NotTranslatedError(f"feedline has no equivalent of its argument {name!r}")
    if "antialias" in arguments:
        antialias = arguments.pop("antialias")
        if state.form is not Form.PIL and not _resizes_as_pillow(
            state, step, arguments["interpolation"], antialias
        ):
            raise NotTranslatedError("with these settings, torch resizes a tensor otherwise than Pillow")
    if cls is ours.Resize and isinstance(arguments["size"], list):
        arguments["size"] = _unwrap_single(arguments["size"])
    if cls is ours.RandomCrop and _is_v2(step) and arguments["padding"]:
        left, right, top, bottom = arguments["padding"]
        arguments["padding"] = left, top, right, bottom
    if cls is ours.ColorJitter:
        arguments = {name: value or 0 for name, value in arguments.items()}
    if cls is ours.RandomErasing:
        arguments["value"] = "random" if arguments["value"] is None else _unwrap_single(arguments["value"])
    if arguments.get("fill") is not None:
        arguments["fill"] = _translate_fill(state, getattr(step, "_fill", {"others": arguments["fill"]}))
    return arguments


def _resizes_as_pillow(state: Translation, step: Any, interpolation: str, antialias: bool) -> bool:
    """Whether this step resizes a tensor as Pillow would.

    Nearest-exact breaks ties otherwise, and version 1 clips bytes once, not after each axis. Only a plain `Resize`
    would show either.
    """
    is_random = type(step).__name__ != "Resize"
    if interpolation in ("nearest", "nearest-exact"):
        return is_random and interpolation == "nearest-exact"
    clips_once = state.dtype == torch.uint8 and not _is_v2(step)
    return antialias and (is_random or interpolation == "bilinear" or not clips_once)


def _translate_fill(state: Translation, fills: dict[Any, Any]) -> Any:
    """Name the masks' fill separately, since a plain fill is for masks too in torchvision, but not in feedline."""
    image_fill = _unwrap_single(_to_python(_get_for_image(fills, state.form)) or 0)
    if "masks" not in state.targets:
        return image_fill
    mask_fill = _unwrap_single(_get_for_tv_type(fills, "Mask") or 0)
    if mask_fill and "boxes" in state.targets:
        raise NotTranslatedError("it would fill the objects' masks")
    return {"image": image_fill, "mask": mask_fill}


def _translate_conversion(state: Translation, name: str) -> Translation:
    if state.form is not Form.PIL and name != "ToImage":
        raise NotTranslatedError("the image is a tensor already")
    if name == "ToTensor":
        if torch.get_default_dtype() != torch.float32:
            raise NotTranslatedError("torch's default dtype is not float32")
        state = state.extend(ours.ToTensor(), dtype=torch.float32, is_planar=True)
    return replace(state, form=_FORM_AFTER[name])


def _translate_cast(state: Translation, step: Any) -> Translation:
    if state.form is Form.PIL:
        raise NotTranslatedError("it does not take a PIL image")
    if isinstance(dtype := step.dtype, dict):
        if "boxes" in state.targets and _get_for_tv_type(dtype, "BoundingBoxes") is not None:
            raise NotTranslatedError("it casts the boxes")
        if "masks" in state.targets:
            state = replace(state, mask_dtype=_get_for_tv_type(dtype, "Mask") or state.mask_dtype)
        dtype = _get_for_image(dtype, state.form)
    if dtype in (None, state.dtype):
        return state
    if not getattr(step, "scale", True):
        return state.extend(ours.TypeCast(dtype), dtype=dtype)
    if (state.dtype, dtype) == (torch.uint8, torch.float32):
        return state.extend(ours.ToTensor(), dtype=dtype, is_planar=True)
    return state.extend(ours.ToDtype(dtype, scale=True), dtype=dtype)


def _translate_container(state: Translation, name: str, step: Any) -> Translation:
    """Translate a random container, whose branches must each leave the image in the form in which they found it."""
    start = replace(state, steps=())
    branches = []
    for branch in step.transforms:
        end = start
        for part in flatten_steps(branch):
            end = translate_step(end, part)
        if replace(end, steps=(), keeps_empty_boxes=start.keeps_empty_boxes, resizes=start.resizes) != start:
            raise NotTranslatedError("it may or may not convert the image")
        branches.append(end.steps[0] if len(end.steps) == 1 else ours.Compose(end.steps or [ours.Identity()]))
        keeps_empty_boxes = state.keeps_empty_boxes or end.keeps_empty_boxes
        state = replace(state, keeps_empty_boxes=keeps_empty_boxes, resizes=state.resizes or end.resizes)
    arguments = {} if name == "RandomOrder" else {"p": _to_python(step.p)}
    return state.extend(getattr(ours, name)(branches, **arguments))


def _translate_timm(state: Translation, step: Any) -> Translation:
    name, is_pil = type(step).__name__, state.form is Form.PIL
    if name in ("MaybeToTensor", "MaybePILToTensor"):
        return _translate_conversion(state, name.removeprefix("Maybe")) if is_pil else state
    if name == "RandomResizedCropAndInterpolation" and is_pil:
        filters = step.interpolation if isinstance(step.interpolation, tuple | list) else [step.interpolation]
        crops = [ours.RandomResizedCrop(step.size, step.scale, step.ratio, resample) for resample in filters]
        return state.extend(ours.RandomChoice(crops) if len(crops) > 1 else crops[0])
    if name == "RandAugment" and is_pil:
        return state.extend(_translate_timm_rand_augment(step))
    if (
        name == "RandomErasing"
        and not is_pil
        and step.min_count == step.max_count == 1
        and not step.rand_color
    ):
        scale, ratio = (step.min_area, step.max_area), [*map(math.exp, step.log_aspect_ratio)]
        return state.extend(
            ours.RandomErasing(step.probability, scale, ratio, "random" if step.per_pixel else 0)
        )
    raise NotTranslatedError("feedline has no kernel for it")


def _translate_timm_rand_augment(step: Any) -> Operation:
    """Recover the config string that timm built the step from, such as "rand-m9-n2", and build ours from it."""
    from timm.data import auto_augment

    first = step.ops[0]
    names = [getattr(op, "name", None) for op in step.ops]
    is_increasing = names == auto_augment._RAND_INCREASING_TRANSFORMS
    if not (is_increasing or names == auto_augment._RAND_TRANSFORMS) or step.choice_weights is not None:
        raise NotTranslatedError("it has a list of operations, or weights, of its own")
    settings = [(op.prob, op.magnitude, op.hparams, op.kwargs) for op in step.ops]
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


def _is_v2(step: object) -> bool:
    return ".v2." in type(step).__module__


def _get_for_image(by_type: dict[Any, Any], form: Form) -> Any:
    """Return the entry for an image of this form, in one of version 2's dicts by type."""
    if form is Form.IMAGE:
        return _get_for_tv_type(by_type, "Image")
    return by_type.get(Image.Image if form is Form.PIL else torch.Tensor, by_type.get("others"))


def _get_for_tv_type(by_type: dict[Any, Any], name: str) -> Any:
    from torchvision import tv_tensors

    return by_type.get(getattr(tv_tensors, name), by_type.get("others"))


def _unwrap_single(value: Any) -> Any:
    return value[0] if isinstance(value, Sequence) and len(value) == 1 else value


def _to_python(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.value
    return value.tolist() if isinstance(value, torch.Tensor) else value
