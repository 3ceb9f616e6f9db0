"""Translating single transforms of Albumentations 2.0.8. A subclass is never translated, as it could do anything.

Each function takes every argument of the class that it translates, by name, so that none can be dropped unseen. It
raises `ValueError` for a value that our steps do not reproduce.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import albumentations as A
import cv2
import numpy as np

from feedline.ops import public as ours
from feedline.ops.step import Operation

Range: TypeAlias = Sequence[Any]
Steps: TypeAlias = list[Operation]

_RESIZE_FILTERS = {
    cv2.INTER_NEAREST: "nearest-floor",
    cv2.INTER_LINEAR: "bilinear",
    cv2.INTER_LINEAR_EXACT: "bilinear",
    cv2.INTER_CUBIC: "bicubic",
    cv2.INTER_AREA: "area",
    cv2.INTER_LANCZOS4: "lanczos",
}
_WARP_FILTERS = {cv2.INTER_NEAREST: "nearest", cv2.INTER_LINEAR: "bilinear", cv2.INTER_AREA: "bilinear"}
_BORDERS = {
    cv2.BORDER_CONSTANT: "constant",
    cv2.BORDER_REPLICATE: "edge",
    cv2.BORDER_REFLECT: "symmetric",
    cv2.BORDER_REFLECT_101: "reflect",
}
_MIN_SIGMA = 1e-3


class Needs(NamedTuple):
    """Which objects the pipeline has parameters for."""

    boxes: bool
    keypoints: bool


def translate_transform(step: Any, needs: Needs) -> Steps | None:
    """Return the steps that do what a transform does when it applies, or None if we have none."""
    # ShiftScaleRotate keeps its arguments as an Affine's.
    cls = A.Affine if type(step) is A.ShiftScaleRotate else type(step)
    if not cls.__module__.startswith("albumentations.") or cls.__name__ not in _TRANSLATORS:
        return None
    function = _TRANSLATORS[cls.__name__]
    arguments = {name: getattr(step, name) for name in inspect.signature(cls).parameters if name != "p"}
    if any(needs) and arguments.get("border_mode") in (cv2.BORDER_REFLECT, cv2.BORDER_REFLECT_101):
        return None  # the border shows more objects, which Albumentations adds
    if arguments.pop("rotate_method", None) == "ellipse" and needs.boxes:
        return None
    if cls is A.CoarseDropout and any(needs):
        return None  # it removes and shrinks objects under the holes
    arguments.pop("keypoint_remapping_method", None)  # two ways to find roughly what we find
    try:
        return function(**arguments)
    except ValueError:
        return None


def _require(condition: object) -> None:
    if not condition:
        raise ValueError("our steps do not reproduce this argument")


def _look_up(table: Mapping[int, str], constant: int) -> Any:
    _require(constant in table)
    return table[constant]


def _order(ends: Range, scale: float = 1, shift: float = 0) -> tuple[Any, Any]:
    """Return a range with its lower end first, in our units."""
    return min(ends) * scale + shift, max(ends) * scale + shift


# Arguments that several transforms share


def _read_resizing(
    interpolation: int, mask_interpolation: int, area_for_downscale: str | None = None
) -> dict[str, Any]:
    _require(mask_interpolation == cv2.INTER_NEAREST and not area_for_downscale)
    filter = _look_up(_RESIZE_FILTERS, interpolation)
    return {"interpolation": filter, "antialias": False, "mask_interpolation": "nearest-floor"}


def _read_fills(fill: Any, fill_mask: Any) -> dict[Any, Any]:
    _require(not isinstance(fill, str) and np.shape(fill) != (1,) and np.ndim(fill_mask) == 0)
    return {"image": fill} | ({} if fill_mask is None else {"mask": fill_mask})


def _read_border(border_mode: int, fill: Any, fill_mask: Any) -> dict[str, Any]:
    return {"padding_mode": _look_up(_BORDERS, border_mode), "fill": _read_fills(fill, fill_mask)}


def _read_warping(interpolation: int, mask_interpolation: int, **border: Any) -> dict[str, Any]:
    _require(mask_interpolation == cv2.INTER_NEAREST)
    return {"interpolation": _look_up(_WARP_FILTERS, interpolation), **_read_border(**border)}


def _read_remapping(**warping: Any) -> dict[str, Any]:
    """Do as `_read_warping` does, for steps where OpenCV puts a fill of one number in the first channel alone."""
    _require(np.ndim(warping["fill"]) or not warping["fill"] or warping["border_mode"] != cv2.BORDER_CONSTANT)
    return _read_warping(**warping)


def _pad_for_crop(size: tuple[int, int], pad_if_needed: bool, pad_position: Any, **border: Any) -> Steps:
    return [ours.PadTo(size, align=pad_position, **_read_border(**border))] if pad_if_needed else []


# Geometry


def _resize(height: int, width: int, **resizing: Any) -> Steps:
    return [ours.Resize((height, width), **_read_resizing(**resizing))]


def _longest_max_size(max_size: Any, max_size_hw: Any, **resizing: Any) -> Steps:
    return [ours.LongestMaxSize(max_size, max_size_hw, **_read_resizing(**resizing))]


def _smallest_max_size(max_size: Any, max_size_hw: Any, **resizing: Any) -> Steps:
    return [ours.SmallestMaxSize(max_size, max_size_hw, **_read_resizing(**resizing))]


def _random_scale(scale_limit: Range, **resizing: Any) -> Steps:
    return [ours.RandomScale(_order(scale_limit, shift=1), **_read_resizing(**resizing))]


def _pad(padding: Any, **border: Any) -> Steps:
    return [ours.Pad(padding, **_read_border(**border))]


def _pad_if_needed(
    min_height: int | None,
    min_width: int | None,
    pad_height_divisor: int | None,
    pad_width_divisor: int | None,
    position: Any,
    **border: Any,
) -> Steps:
    size, multiple = (min_height or 1, min_width or 1), (pad_height_divisor or 1, pad_width_divisor or 1)
    return [
        ours.PadTo(size, multiple if max(multiple) > 1 else None, align=position, **_read_border(**border))
    ]


def _random_crop(height: int, width: int, **padding: Any) -> Steps:
    return [*_pad_for_crop((height, width), **padding), ours.RandomCrop((height, width))]


def _center_crop(height: int, width: int, **padding: Any) -> Steps:
    return [*_pad_for_crop((height, width), **padding), ours.Crop((height, width))]


def _crop(x_min: int, y_min: int, x_max: int, y_max: int, **padding: Any) -> Steps:
    _require(not padding["pad_if_needed"] or padding["pad_position"] == "top_left")
    return [
        *_pad_for_crop((y_max, x_max), **padding),
        ours.Crop((y_max - y_min, x_max - x_min), y_min, x_min),
    ]


def _random_resized_crop(size: Range, scale: Range, ratio: Range, **resizing: Any) -> Steps:
    return [ours.RandomResizedCrop(size, scale, ratio, **_read_resizing(**resizing))]


def _random_sized_crop(min_max_height: Range, size: Range, w2h_ratio: float, **resizing: Any) -> Steps:
    return [ours.RandomSizedCrop(size, min_max_height, w2h_ratio, **_read_resizing(**resizing))]


def _crop_non_empty_mask(
    height: int, width: int, ignore_values: Range | None, ignore_channels: Range | None
) -> Steps:
    _require(not ignore_channels)
    return [ours.RandomForegroundCrop((height, width), sorted({0, *(ignore_values or ())}))]


def _affine(
    scale: Mapping[str, Range],
    translate_percent: Mapping[str, Range] | None,
    translate_px: Mapping[str, Range] | None,
    rotate: Range,
    shear: Mapping[str, Range],
    fit_output: bool,
    keep_ratio: bool,
    balanced_scale: bool,
    **warping: Any,
) -> Steps:
    def by_axis(ranges: Mapping[str, Range] | None) -> tuple[Any, ...]:
        return (*_order(ranges["x"]), *_order(ranges["y"])) if ranges else (0, 0)

    _require(not fit_output)
    shifts = by_axis(translate_percent), tuple(map(int, by_axis(translate_px)))
    options = _read_warping(**warping)
    return [
        ours.Affine(
            by_axis(scale), _order(rotate), by_axis(shear), *shifts, keep_ratio, balanced_scale, **options
        )
    ]


def _rotate(limit: Range, crop_border: bool, **warping: Any) -> Steps:
    _require(not crop_border)
    return [ours.Affine(rotate=_order(limit), **_read_warping(**warping))]


def _perspective(scale: Range, keep_size: bool, fit_output: bool, **warping: Any) -> Steps:
    _require(not fit_output)
    return [ours.Perspective(_order(scale), keep_size, **_read_remapping(**warping))]


def _elastic_transform(
    alpha: float, sigma: float, approximate: bool, same_dxdy: bool, noise_distribution: Any, **warping: Any
) -> Steps:
    return [
        ours.ElasticDistortion(
            alpha, sigma, noise_distribution, same_dxdy, approximate, **_read_remapping(**warping)
        )
    ]


def _grid_distortion(num_steps: int, distort_limit: Range, normalized: bool, **warping: Any) -> Steps:
    return [ours.GridDistortion(num_steps, _order(distort_limit), normalized, **_read_remapping(**warping))]


def _optical_distortion(distort_limit: Range, mode: Any, **warping: Any) -> Steps:
    return [ours.OpticalDistortion(_order(distort_limit), mode, **_read_remapping(**warping))]


# Colour


def _brightness_contrast(
    brightness_limit: Range, contrast_limit: Range, brightness_by_max: bool, ensure_safe_range: bool
) -> Steps:
    _require(not ensure_safe_range)
    return [ours.BrightnessContrast(_order(brightness_limit), _order(contrast_limit), not brightness_by_max)]


def _hue_saturation_value(hue_shift_limit: Range, sat_shift_limit: Range, val_shift_limit: Range) -> Steps:
    limits = (hue_shift_limit, 1 / 180), (sat_shift_limit, 1 / 255), (val_shift_limit, 1 / 255)
    return [ours.HueSaturationValue(*(_order(*limit) for limit in limits))]


def _rgb_shift(r_shift_limit: Range, g_shift_limit: Range, b_shift_limit: Range) -> Steps:
    """Limits of up to 1 are fractions of white, and larger ones are levels."""
    limits = r_shift_limit, g_shift_limit, b_shift_limit
    return [ours.RGBShift(*(_order(limit, 1 / 255 if np.abs(limit).max() > 1 else 1) for limit in limits))]


def _color_jitter(brightness: Range, contrast: Range, saturation: Range, hue: Range) -> Steps:
    return [ours.ColorJitter(_order(brightness), _order(contrast), _order(saturation), _order(hue), "opencv")]


def _to_gray(num_output_channels: int, method: str) -> Steps:
    _require(method == "weighted_average")
    return [ours.RandomGrayscale(1.0) if num_output_channels == 3 else ours.Grayscale(num_output_channels)]


def _gaussian_blur(blur_limit: Range, sigma_limit: Range) -> Steps:
    """It draws any size in the range and makes that odd, so the odd sizes are not equally likely. 0 is automatic."""
    _require(sigma_limit[1] >= _MIN_SIGMA)
    counts = Counter(size | 1 if size else None for size in range(blur_limit[0], blur_limit[1] + 1))
    blurs: Steps = [
        ours.GaussianBlur(size, (max(sigma_limit[0], _MIN_SIGMA), sigma_limit[1])) for size in counts
    ]
    return blurs if len(blurs) == 1 else [ours.RandomChoice(blurs, [*counts.values()])]


def _motion_blur(blur_limit: Range, allow_shifted: bool, angle_range: Range, direction_range: Range) -> Steps:
    return [ours.MotionBlur(blur_limit, angle_range, direction_range, allow_shifted)]


def _sharpen(alpha: Range, lightness: Range, method: str, kernel_size: int, sigma: float) -> Steps:
    _require(method == "kernel")  # which has no use for the last two
    return [ours.Sharpen(_order(alpha), _order(lightness))]


def _gauss_noise(std_range: Range, mean_range: Range, per_channel: bool, noise_scale_factor: float) -> Steps:
    _require(noise_scale_factor == 1)
    return [ours.GaussianNoise(mean_range, std_range, per_channel=per_channel)]


def _image_compression(compression_type: str, quality_range: Range) -> Steps:
    _require(compression_type == "jpeg")
    return [ours.JPEG(quality_range, bgr=True)]


def _coarse_dropout(
    num_holes_range: Range, hole_height_range: Range, hole_width_range: Range, **fills: Any
) -> Steps:
    return [ours.CoarseDropout(num_holes_range, hole_height_range, hole_width_range, _read_fills(**fills))]


# Conversion


def _normalize(mean: Any, std: Any, max_pixel_value: float, normalization: str) -> Steps:
    _require(normalization == "standard")
    means, deviations = np.multiply(mean, max_pixel_value), np.multiply(std, max_pixel_value)
    step = ours.Normalize(means.tolist(), deviations.tolist())
    # Ours takes such small figures for a mistake, unless it is given floats.
    return [ours.TypeCast("float32"), step] if max(abs(means).max(), deviations.max()) <= 1 else [step]


def _to_float(max_value: float | None) -> Steps:
    _require(max_value is None)
    return [ours.ConvertImageDtype("float32")]


def _to_tensor(transpose_mask: bool) -> Steps:
    _require(not transpose_mask)
    return [ours.PILToTensor()]


def _d4() -> Steps:
    return [ours.RandomRotate90(), ours.RandomHorizontalFlip()]


_TRANSLATORS: dict[str, Callable[..., Steps]] = {
    "NoOp": list,
    "HorizontalFlip": lambda: [ours.RandomHorizontalFlip(1.0)],
    "VerticalFlip": lambda: [ours.RandomVerticalFlip(1.0)],
    "Transpose": lambda: [ours.RandomTranspose(1.0)],
    "RandomRotate90": lambda: [ours.RandomRotate90()],
    "D4": _d4,
    "SquareSymmetry": _d4,
    "Resize": _resize,
    "LongestMaxSize": _longest_max_size,
    "SmallestMaxSize": _smallest_max_size,
    "RandomScale": _random_scale,
    "Pad": _pad,
    "PadIfNeeded": _pad_if_needed,
    "RandomCrop": _random_crop,
    "CenterCrop": _center_crop,
    "Crop": _crop,
    "RandomResizedCrop": _random_resized_crop,
    "RandomSizedCrop": _random_sized_crop,
    "CropNonEmptyMaskIfExists": _crop_non_empty_mask,
    "BBoxSafeRandomCrop": lambda erosion_rate: [ours.RandomBoxSafeCrop(erosion_rate)],
    "RandomSizedBBoxSafeCrop": lambda erosion_rate, **rest: [
        ours.RandomBoxSafeCrop(erosion_rate),
        *_resize(**rest),
    ],
    "Affine": _affine,
    "Rotate": _rotate,
    "Perspective": _perspective,
    "ElasticTransform": _elastic_transform,
    "GridDistortion": _grid_distortion,
    "OpticalDistortion": _optical_distortion,
    "RandomBrightnessContrast": _brightness_contrast,
    "RandomGamma": lambda gamma_limit: [ours.Gamma(_order(gamma_limit, 1 / 100))],
    "HueSaturationValue": _hue_saturation_value,
    "RGBShift": _rgb_shift,
    "ColorJitter": _color_jitter,
    "CLAHE": lambda clip_limit, tile_grid_size: [ours.CLAHE(_order(clip_limit), tile_grid_size[::-1])],
    "ToGray": _to_gray,
    "Blur": lambda blur_limit: [ours.BoxBlur(blur_limit)],
    "GaussianBlur": _gaussian_blur,
    "MotionBlur": _motion_blur,
    "MedianBlur": lambda blur_limit: [ours.MedianBlur(blur_limit)],
    "Sharpen": _sharpen,
    "GaussNoise": _gauss_noise,
    "ImageCompression": _image_compression,
    "CoarseDropout": _coarse_dropout,
    "Normalize": _normalize,
    "ToFloat": _to_float,
    "ToTensorV2": _to_tensor,
}
