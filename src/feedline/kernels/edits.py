"""Edits: the instructions that `kernels.pixels` runs on an image. Importing this does not load Numba.

To add one, give it a `Kind`, and a branch in `kernels.extras.run_edit`.
"""

import enum

import numpy as np


class Kind(enum.IntEnum):
    """What an edit does, and what its `amount` means. NOTHING must be 0, and the extras last."""

    NOTHING = 0
    # Blends. The amount is a factor: 1 keeps the image, and 0 gives black, grey or a smoothed image.
    BRIGHTNESS = enum.auto()
    CONTRAST = enum.auto()
    SATURATION = enum.auto()
    SHARPNESS = enum.auto()
    HUE = enum.auto()  # turns of the colour wheel
    HSV = enum.auto()  # the same, and `matrix` begins with factors for saturation and value
    PERMUTE = enum.auto()  # of the channels: an index into `CHANNEL_ORDERS`
    # Mappings from each level to another.
    INVERT = enum.auto()
    POSTERIZE = enum.auto()  # bits to keep
    SOLARIZE = enum.auto()  # the lowest level that is inverted
    SOLARIZE_ADD = enum.auto()  # what levels under 128 gain
    AUTOCONTRAST = enum.auto()
    EQUALIZE = enum.auto()
    BLUR = enum.auto()  # sigma
    WARP = enum.auto()
    # A weighted sum of several versions of the image. The amount is the weight of the version at hand.
    FORK = enum.auto()  # begin the sum, and keep the image
    MIX = enum.auto()  # add to the sum, and go back to the kept image
    JOIN = enum.auto()  # the sum becomes the image
    # The warps of policies such as RandAugment. `kernels.pixels.write_policy_edits` turns each into a WARP.
    ROTATE = enum.auto()  # degrees
    SHEAR_X = enum.auto()  # a slope
    SHEAR_Y = enum.auto()
    SHIFT_X = enum.auto()  # pixels
    SHIFT_Y = enum.auto()
    SLIDE_X = enum.auto()  # a fraction of the side, truncated to whole pixels
    SLIDE_Y = enum.auto()
    # From here on, `kernels.extras` runs them, and `matrix` begins with any further numbers. White is 1.
    LINEAR = enum.auto()  # a gain; an offset, and 1 if that is a multiple of the mean
    OFFSET = enum.auto()  # no amount; an offset for each channel
    GAMMA = enum.auto()  # the exponent
    SHIFT_HSV = enum.auto()  # turns; offsets for saturation and value
    NOISE = enum.auto()  # sigma; the mean, 1 if each channel has its own noise, 1 to clip
    CLAHE = enum.auto()  # the clip limit; rows and columns of tiles
    MEDIAN = enum.auto()
    MOTION = enum.auto()  # the angle in radians; the direction from -1 to 1, shifts in x and y
    LAPLACIAN = enum.auto()  # the weight of each of 3 x 3 pixels; what the middle one has besides


class Rounding(enum.IntEnum):
    """How a blend rounds."""

    DOWN = 0  # as in Pillow up to 13.0. Our transforms keep to this, so that a seed keeps its bytes
    NEAREST = enum.auto()
    OPENCV = enum.auto()  # as Albumentations' colour jitter, which also has another hue


class Border(enum.IntEnum):
    """What a warp shows beyond the image."""

    HARD = 0  # the fill, as Pillow draws it. Such a warp also rounds as Pillow does
    FADING = enum.auto()  # the fill, blended into the image's edge as OpenCV does
    EDGE = enum.auto()
    REFLECT = enum.auto()
    SYMMETRIC = enum.auto()


class Map(enum.IntEnum):
    """How a warp finds its sources, and what its `matrix` holds."""

    MATRIX = 0  # as Pillow has it: from an output point to its source
    GRID = enum.auto()  # the range of a cell's stretch, the cells in a side, 1 to keep their total length
    CAMERA = enum.auto()  # the range of the radial coefficient
    FISHEYE = enum.auto()
    ELASTIC = enum.auto()  # alpha, sigma, the blur's radius, 1 field or 2, 1 for uniform noise


def _to_ints(*kinds: Kind) -> tuple[int, ...]:
    """Return plain ints, among which Numba can look for the field of a record."""
    return tuple(kind.value for kind in kinds)


POLICY_WARPS = _to_ints(
    Kind.ROTATE, Kind.SHEAR_X, Kind.SHEAR_Y, Kind.SHIFT_X, Kind.SHIFT_Y, Kind.SLIDE_X, Kind.SLIDE_Y
)
IN_OUTPUT_KINDS = _to_ints(
    *(Kind.NOTHING, Kind.BRIGHTNESS, Kind.CONTRAST, Kind.SATURATION, Kind.HUE, Kind.HSV),
    *(Kind.LINEAR, Kind.OFFSET, Kind.GAMMA, Kind.SHIFT_HSV, Kind.NOISE, Kind.CLAHE),
)
"""The kinds that may run directly in the output: they need no second tile, and touch no byte past a plane."""

FILTERS = ("nearest", "bilinear", "bicubic")
NEAREST, BILINEAR, BICUBIC = range(3)
CHANNEL_ORDERS = ((0, 1, 2), (0, 2, 1), (1, 0, 2), (1, 2, 0), (2, 0, 1), (2, 1, 0))

EDIT = np.dtype(
    [
        ("kind", np.int32),
        ("filter", np.int32),  # of a warp
        ("amount", np.float64),
        ("radius", np.int32, (2,)),  # of a blur: in x, then in y
        ("matrix", np.float64, (8,)),
        ("fill", np.float64, (3,)),
        ("seed", np.int64),  # a stream, for an edit that draws by itself
        ("channel", np.int32),  # of the image, if the tile is just that one
        ("border", np.int8),
        ("map", np.int8),
        ("rounding", np.int16),
    ]
)
"""One instruction for one image. An edit of all zeros does nothing."""
