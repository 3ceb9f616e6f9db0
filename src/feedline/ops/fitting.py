"""Reading a stored target, and checking that it fits its image."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import numpy as np

from feedline import kernels
from feedline.batch.buffers import Buffers
from feedline.batch.column import Column, image_sizes
from feedline.batch.context import BatchContext
from feedline.batch.lazy import Files
from feedline.batch.objects import AREA, VISIBLE, Annotations, has_area, scale_areas, to_xyxy
from feedline.core.errors import DataError, RowError, renumber_errors
from feedline.core.spec import Array, Spec, image_axes, is_image, resize_spec
from feedline.io import raw
from feedline.io.decoder import BatchDecoder
from feedline.io.raw import decode_masks
from feedline.io.windows import DecodePart, TakesSamples, Window, decode_windows, read_orientation, read_size
from feedline.ops.apply_moves import apply_moves
from feedline.ops.decoding import ENCODED, Decode
from feedline.ops.image import as_hwc
from feedline.ops.move_targets import SIZED_MATRIX, attach_sizes
from feedline.ops.moves import ResizeMove
from feedline.ops.step import Example, Specs, Step
from feedline.ops.targets import Aligned, Mask, Matrix, Objects, Target

_BINARY = (0, 0), (255, 1)

_HARMLESS_SHARE, _HARMLESS_PIXELS = 0.05, 2
_MAX_SHARE = 2
_MIN_BOXES_TO_REFUSE = 4

_FITTED_AREA = "\0area"
PATHS = Spec(str)

ChooseWindows: TypeAlias = Callable[[Array], Array]
"""Takes each image's height and width, and returns the (top, left, height, width) that is needed of it."""


@dataclass(frozen=True)
class ReadTarget(Step):
    """Reads a stored target, and checks its size against the image's, which for a file its header tells.

    Its inputs are the image and the stored target. A new `Matrix` takes the image alone.
    """

    op: Target
    decode: Decode | None
    """How the image is decoded, if the input is its file."""
    own_decode: Decode | None = None
    """How an aligned image is decoded, if it is a file."""
    classes: str | None = None
    """The dtype of a mask that is still to be read."""
    scale: int = 1
    primary_input = -1

    is_settled: bool = False
    """Whether the user or the format has said if EXIF applies."""
    validates: Literal["stored", "made"] | None = None
    """Set if the boxes are to be validated, because they are stored in the user's data or made by a function."""

    @property
    def is_first(self) -> bool:
        """Whether it reads the target as it is stored, and does not only check it again."""
        return bool(self.classes) or isinstance(self.op, Aligned)

    def __post_init__(self) -> None:
        if self.decode and self.decode.reduce and isinstance(self.op, Aligned):
            raise DataError(f"{self.id.title} cannot follow {self.decode!r}, which shrinks. Leave reduce out")

    @property
    def random(self) -> bool:
        return False

    def explain(self) -> list[str]:
        return [f"fitted to the image: {self.op!r}"]

    def infer(self, inputs: Specs, example: Example | None = None) -> Self:
        image, stored = inputs[0], inputs[-1]
        size = (
            [side and side * self.scale for side in image_axes(image)[:2]]
            if is_image(image)
            else [None, None]
        )
        if isinstance(self.op, Matrix):
            output = SIZED_MATRIX
        elif isinstance(self.op, Objects):
            output = stored
        elif self.classes:
            output = Spec(self.classes, size)
        else:
            output = ENCODED if self.own_decode else resize_spec(stored, *size)
        return replace(self, inputs=inputs, outputs=(output,))

    def run(
        self, columns: Sequence[Column], context: BatchContext, choose_windows: ChooseWindows | None = None
    ) -> Sequence[Column]:
        """With `choose_windows`, only a window of each mask's file is read and returned."""
        image, column = columns[0], paths_to_files(columns[-1], self.inputs[-1])
        orientations: dict[int, int] = {}
        with context.error_context(self.id.title):
            sizes = decoded_sizes = read_sizes(image, self.decode, context.buffers, orientations)
            if self.decode and self.decode.reduce:
                sizes = read_sizes(image, replace(self.decode, reduce=False), context.buffers)
        if isinstance(self.op, Matrix):
            matrices = np.asarray(column.load(context.buffers).values) if len(columns) > 1 else np.eye(3)
            factors = np.c_[np.rint(sizes / decoded_sizes)[:, ::-1], np.ones(len(sizes))]
            sized = attach_sizes(matrices @ (np.eye(3) * factors[:, None]), *decoded_sizes.T)
            sized[:, 4, :2] = sizes
            return [Column(sized, owned=True)]
        with context.with_paths(column.paths).error_context(self.id.title):
            target_orientations: dict[int, int] = {}
            reader = (
                isinstance(self.op, Mask) and self.classes and MaskReader(self.op, np.dtype(self.classes))
            )
            if reader and choose_windows:
                parts = reader.read_windows(column, choose_windows(sizes), context.buffers)
                column = Column([part.pixels for part in parts])
                target_sizes = np.array([part.image_size for part in parts], np.int64)
            else:
                if reader:
                    spec = ENCODED if self.inputs[1] == PATHS else self.inputs[1]
                    column = Column(reader.read(column, spec, context.buffers))
                target_sizes = read_sizes(column, self.own_decode, context.buffers, target_orientations)
            self._check_sizes(image, sizes, target_sizes, orientations)
            for row in () if self.is_settled else sorted(orientations | target_orientations):
                orientation = target_orientations.get(row)
                orientation = orientation or self._read_mask_orientation(columns[-1], row, context.buffers)
                self._check_orientations(row, orientations.get(row, 1), orientation, target_sizes[row])
        if isinstance(self.op, Objects) and isinstance(column.values, Annotations):
            if self.validates:
                with context.error_context(self.id.title):
                    _validate_boxes(column.values, sizes, self.op, is_stored=self.validates == "stored")
            return [Column(fit_objects(column.values, self.op, sizes, decoded_sizes))]
        if decoded_sizes is not sizes:
            assert isinstance(column.values, list)
            column = Column([*map(_shrink_mask, column.values, decoded_sizes.tolist())])
        return [column]

    def _check_sizes(
        self, image: Column, sizes: Array, target_sizes: Array, orientations: dict[int, int]
    ) -> None:
        differs = (target_sizes != sizes * self.scale).any(axis=1) & target_sizes.all(axis=1)
        for row in np.flatnonzero(differs).tolist():
            # Some labelling tools state the size as it is stored, before EXIF turns the image.
            is_sideways = orientations.get(row, 1) > 4 and (target_sizes[row] == sizes[row, ::-1]).all()
            if not (is_sideways and self.is_settled and isinstance(self.op, Objects)):
                problem = self._describe_mismatch(image.take(np.array([row])), sizes[row], target_sizes[row])
                raise RowError(row, problem)

    def _read_mask_orientation(self, stored: Column, row: int, buffers: Buffers) -> int:
        """Return the EXIF orientation of a mask's own file."""
        if not self.classes or self.inputs[1] not in (ENCODED, PATHS):
            return 1
        orientations: dict[int, int] = {}
        read_sizes(
            paths_to_files(stored, self.inputs[1]).take(np.array([row])), Decode(), buffers, orientations
        )
        return orientations.get(0, 1)

    def _check_orientations(self, row: int, image_turn: int, target_turn: int, target_size: Array) -> None:
        """Raise if it is unknown whether the target was made before EXIF turned its image. Only the sizes can tell."""
        size_tells = (image_turn > 4) != (target_turn > 4) and target_size[0] != target_size[1]
        if image_turn != target_turn and not size_tells:
            raise RowError(
                row,
                f"EXIF data turns the image (orientation {image_turn}) apart from its {self._kind}, which may have "
                "been made from the stored pixels or the upright ones. Begin with T.Decode(apply_exif=False) for "
                "the stored ones, or T.Decode(apply_exif=True) for the upright ones",
            )

    @property
    def _kind(self) -> str:
        return {Mask: "mask", Objects: "annotation"}.get(type(self.op), "aligned image")

    def _describe_mismatch(self, image: Column, size: Array, target_size: Array) -> str:
        kind = self._kind
        verb = "says" if isinstance(self.op, Objects) else "is"
        problem = f"the image is {size[0]}x{size[1]}, but its {kind} {verb} {target_size[0]}x{target_size[1]}"
        if self.decode:
            opposite = replace(self.decode, apply_exif=not self.decode.apply_exif, reduce=False)
            if (read_sizes(image, opposite, Buffers())[0] * self.scale == target_size).all():
                return (
                    f"{problem}, because the image's EXIF data turns it on its side. "
                    f"If the {kind} was made for that, begin with T.Decode(apply_exif={opposite.apply_exif})"
                    + ". If only its stated size is that of the stored pixels, pass apply_exif=True"
                    * (isinstance(self.op, Objects) and self.decode.apply_exif)
                )
        as_first = f", and the first pair's was {self.scale} times the image's size" * (self.scale > 1)
        return f"{problem}{as_first}. Give them sizes that fit, or leave the pair out"


def paths_to_files(column: Column, spec: Spec) -> Column:
    """Return a column of paths as a column of files. Any other column is returned as it is."""
    if spec != PATHS or not isinstance(column.values, list):
        return column
    for row, text in enumerate(column.values):
        if " " in text and text.replace(" ", "").isdecimal():
            raise RowError(
                row, f"{text[:40]!r} is run-length code, not a path. Decode it to an array with map first"
            )
    return Column(Files(column.values))


def read_sizes(
    column: Column, decode: Decode | None, buffers: Buffers, orientations: dict[int, int] | None = None
) -> Array:
    """Return the height and width of each image: of its pixels, or as `decode` would give it.

    EXIF orientations other than 1 are added to `orientations`, by row.
    """
    if not decode:
        return image_sizes(column)
    sizes = np.empty((len(column), 2), np.int64)
    for rows, contents in column.read_groups(buffers):
        with renumber_errors(rows):
            if decode.mode == "raw":
                read = functools.partial(raw.read_size, decoding=decode._decoding, channels=decode.channels)
                sizes[rows.start : rows.stop] = [read_size(contents, row, read) for row in range(len(rows))]
                if orientations is not None:
                    read_turn = functools.partial(raw.read_orientation, decoding=decode._decoding)
                    turns = (read_orientation(contents, row, read_turn) for row in range(len(rows)))
                    orientations.update(
                        (row, turn) for row, turn in zip(rows, turns, strict=True) if turn > 1
                    )
                continue
            decoder = BatchDecoder(contents, decode._decoding)
        sizes[rows.start : rows.stop] = np.column_stack([decoder.heights, decoder.widths])
        if orientations is not None:
            orientations.update(
                (rows[row], orientation) for row, orientation in decoder.read_orientations().items()
            )
    return sizes


def read_windows(
    files: Column, windows: Array, decode: DecodePart, takes_samples: TakesSamples, buffers: Buffers
) -> list[Window]:
    """Decode a window of each file in a column."""

    def decode_in_group(row: int, content: bytes | Array) -> Array:
        return decode(rows[row], content)

    parts = []
    for rows, contents in files.read_groups(buffers):
        with renumber_errors(rows):
            parts += decode_windows(contents, windows[rows.start : rows.stop], decode_in_group, takes_samples)
    return parts


@dataclass(frozen=True)
class MaskReader:
    """Reads masks as people store them, and gives one class number for each pixel."""

    mask: Mask
    dtype: np.dtype[np.generic] | None = None
    """The dtype of the classes. With None, each mask keeps its own."""

    def read(self, column: Column, spec: Spec, buffers: Buffers) -> list[Array]:
        """Return the classes of each mask. `spec` is that of the stored column: files' contents, or arrays."""
        masks = []
        for row, (pixels, lossy) in enumerate(self._read_stored(column, spec, buffers)):
            try:
                masks.append(self._narrow(self._to_classes(pixels, lossy)))
            except DataError as error:
                raise RowError(row, str(error)) from None
        return masks

    def read_windows(self, files: Column, windows: Array, buffers: Buffers) -> list[Window]:
        """Return the classes in a window of each file."""

        def decode(row: int, content: bytes | Array) -> Array:
            if isinstance(content, np.ndarray):
                return self._narrow(self._to_classes(content, lossy=False))
            return self.read(Column([content]), ENCODED, buffers)[0]

        return read_windows(files, windows, decode, lambda tiff: tiff.is_grey, buffers)

    def _read_stored(self, column: Column, spec: Spec, buffers: Buffers) -> Iterator[tuple[Array, bool]]:
        """Yield each mask as HWC, and whether its values are only close to what was saved."""
        if spec != ENCODED:
            values = column.load(buffers).values
            assert isinstance(values, list | np.ndarray)
            yield from ((as_hwc(pixels[None], spec)[0], False) for pixels in values)
            return
        for rows, contents in column.read_groups(buffers):
            with renumber_errors(rows):
                yield from decode_masks(
                    contents, buffers, colors=self._is_by_color or self.mask.values == "binary"
                )

    def _to_classes(self, pixels: Array, lossy: bool) -> Array:
        is_binary = self.mask.values == "binary"
        if lossy and not is_binary:
            raise DataError(
                'the mask is a JPEG, which blurs classes. If it is black and white pass values="binary", '
                "and otherwise save it as PNG"
            )
        if pixels.shape[2] in (2, 4):
            if not self._is_by_color and (pixels[..., -1] != pixels[0, 0, -1]).any():
                raise DataError("the mask is partly transparent, which says no class. Save it without alpha")
            pixels = pixels[..., :-1]
        if pixels.shape[2] not in (1, 3):
            raise DataError(
                f"the mask has {pixels.shape[2]} channels. For one for each class, see fl.targets.Aligned"
            )
        if lossy:
            return np.asarray(pixels[..., pixels.shape[2] // 2] > 127).view(np.uint8)
        if pixels.dtype == bool:
            pixels = pixels.view(np.uint8) * np.uint8(255 if is_binary else 1)
        if self._is_by_color:
            if pixels.dtype != np.uint8:
                raise DataError(
                    f"values lists colours, but the mask is {pixels.dtype}. List its stored values"
                )
            return self._look_up(np.broadcast_to(pixels, (*pixels.shape[:2], 3)))
        if pixels.shape[2] == 3 and (coloured := (pixels[..., 1:] != pixels[..., :1]).any(axis=2)).any():
            raise DataError(
                f"the mask has colours, such as {tuple(pixels[coloured][0].tolist())}. "
                "Give the class of each, as in values={(0, 0, 0): 0, (128, 0, 0): 1}"
            )
        return self._look_up(pixels[..., :1]) if self.mask.values else pixels[..., 0]

    def _look_up(self, pixels: Array) -> Array:
        keys, classes = self._table
        flat = np.array(pixels, order="C").reshape(-1, pixels.shape[2])
        out = np.empty(len(flat), classes.dtype)
        if (unknown := kernels.masks.map_to_classes(out, flat, keys, classes)) >= 0:
            value = tuple(flat[unknown].tolist()) if self._is_by_color else flat[unknown, 0]
            lacking = (
                'is neither 0 nor 255, as "binary" says' if self.mask.values == "binary" else "values lacks"
            )
            row, column = divmod(unknown, pixels.shape[1])
            raise DataError(
                f"the mask has {value} in row {row} and column {column}, which {lacking}. "
                "Give it a class in values, or mend the mask"
            )
        return out.reshape(pixels.shape[:2])

    def _narrow(self, classes: Array) -> Array:
        narrowed = classes.astype(self.dtype or classes.dtype, order="C", copy=False)
        if narrowed.itemsize < classes.itemsize and (narrowed != classes).any():
            raise DataError(
                f"the mask holds {classes.max()}, but the first ones were {self.dtype}. "
                "Save them all with 16 bits, or give the classes with values"
            )
        return narrowed

    @property
    def _is_by_color(self) -> bool:
        return isinstance(self.mask.values, tuple) and isinstance(self.mask.values[0][0], tuple)

    @functools.cached_property
    def _table(self) -> tuple[Array, Array]:
        keys, classes = map(
            np.array, zip(*(_BINARY if self.mask.values == "binary" else self.mask.values), strict=True)
        )
        return keys @ [1 << 16, 1 << 8, 1] if self._is_by_color else keys, classes.astype(
            np.min_scalar_type(classes.max())
        )


class Misplaced(NamedTuple):
    """What is wrong with boxes. Each field has a bool for each box, and at most one is true for a box."""

    impossible: Array
    """Not finite, or of a negative size. That is an error."""
    empty: Array
    """Of no area, which is left out."""
    outside: Array
    """Wholly outside, which is left out."""
    overshooting: Array
    """Further out than rounding or a shaky hand explains. It is clipped, as harmless overshoot is."""


def find_misplaced(corners: Array, sides: Array, pixel: float = 1.0) -> Misplaced:
    """Find the boxes that do not lie in their image as they should.

    `sides` are the width and height of each box's image, or 0 if unknown. `pixel` is 0 for normalised boxes.
    """
    first, last = corners[:, :2], corners[:, 2:]
    impossible: Any = ~np.isfinite(corners).all(axis=1) | (last < first).any(axis=1)
    empty = (last == first).any(axis=1) & ~impossible
    is_checked = (sides > 0).all(axis=1) & ~(impossible | empty)
    outside = ((last <= 0) | (first >= sides)).any(axis=1) & is_checked
    slack = np.maximum(_HARMLESS_SHARE * sides, _HARMLESS_PIXELS * pixel)
    overshooting = ((first < -slack) | (last > sides + slack)).any(axis=1) & is_checked & ~outside
    return Misplaced(impossible, empty, outside, overshooting)


def _validate_boxes(objects: Annotations, sizes: Array, target: Objects, *, is_stored: bool) -> None:
    """Raise for a user's box that cannot be right. Those that overshoot are clipped later, and empty ones left out."""
    corners, rows = to_xyxy(objects.boxes, target.box_format), objects.owners
    sides = np.ones((1, 2)) if target.normalized else sizes[rows, ::-1]
    problems = find_misplaced(corners, sides, pixel=not target.normalized)
    read_as = f"box_format={target.box_format!r} and normalized={target.normalized}"
    advice = f"Check that {read_as} are right" if is_stored else f"The function must give {read_as}"
    in_pixels = target.normalized & (corners > _MAX_SHARE).any(axis=1)
    if (is_wrong := problems.impossible | in_pixels).any():
        number = int(is_wrong.argmax())
        problem = (
            "its size is negative or no number"
            if problems.impossible[number]
            else "they are no shares of the image"
        )
        raise RowError(
            rows[number],
            f"object {objects.numbers[number]} has the corners {corners[number].tolist()}, so {problem}. {advice}",
        )


def count_misplaced(objects: Annotations, sizes: Array, target: Objects) -> Array:
    """Count the boxes, those that reach far outside their image, and those that lie within its first pixel."""
    corners = to_xyxy(objects.boxes, target.box_format)
    sides = np.ones((1, 2)) if target.normalized else sizes[objects.owners, ::-1]
    problems = find_misplaced(corners, sides, pixel=not target.normalized)
    in_shares = (corners <= 1).all(axis=1) & (corners % 1 > 0).any(axis=1) & (not target.normalized)
    return np.array([len(corners), (problems.overshooting | problems.outside).sum(), in_shares.sum()])


def refuse_other_units(counts: Array, name: str, target: Objects) -> None:
    """Raise if the sums of `count_misplaced` show that most boxes are in another format than was declared."""
    boxes, far_out, in_first_pixel = counts.tolist()
    if 2 * in_first_pixel > boxes:
        raise DataError(
            f"Most boxes in {name!r} lie within their image's first pixel. If they are shares of its size, pass "
            "normalized=True"
        )
    if 2 * far_out > boxes >= _MIN_BOXES_TO_REFUSE:
        raise DataError(
            f"Most boxes in {name!r} reach far outside their image. Check that box_format={target.box_format!r} and "
            f"normalized={target.normalized} are right. If they are, clip the boxes first"
        )


def _shrink_mask(mask: Array, size: Sequence[int]) -> Array:
    return np.asarray(
        apply_moves(mask[None, ..., None], [ResizeMove(size[0], size[1], "nearest")])[0][..., 0]
    )


def fit_objects(stored: Annotations, target: Objects, sizes: Array, decoded_sizes: Array) -> Annotations:
    """Return stored objects as clipped corners, in the pixels of images that are decoded at `sizes` or reduced."""
    reduction = np.rint(sizes / decoded_sizes)
    is_new = VISIBLE not in stored.fields  # or else they are only checked again
    fields = {
        "boxes": to_xyxy(stored.boxes, target.box_format),
        VISIBLE: np.ones(len(stored.boxes), np.float32) if is_new else stored.fields[VISIBLE],
    }
    if has_area(stored):  # which is in pixels however the boxes are stored, and is not clipped with them
        fields[_FITTED_AREA] = scale_areas(stored.fields[AREA], 1 / reduction.prod(axis=1)[stored.owners])
    scaling = np.zeros((len(sizes), 3, 3))
    scaling[:, 1, 1], scaling[:, 0, 0] = ((sizes if target.normalized else 1) / reduction).T
    scaling[:, 2, 2] = 1
    objects = replace(stored, paths=()).with_fields(fields).transform(scaling, decoded_sizes)
    if has_area(stored):
        fields = dict(objects.fields)
        fields[AREA] = fields.pop(_FITTED_AREA)
        objects = replace(objects, fields=fields)
    return objects.with_fields({VISIBLE: np.ones(len(objects.boxes), np.float32)}) if is_new else objects
