"""Where a target meets its image: reading it, and checking that their sizes fit. Headers tell those of files."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from feedline.batch.annotations import Annotations
from feedline.batch.buffers import Buffers
from feedline.batch.column import Column, image_sizes
from feedline.batch.deferred import Files, Spans
from feedline.batch.samples import Samples
from feedline.core.errors import DataError, RowError, renumbering
from feedline.core.spec import Array, Spec, image_axes, is_image, resized
from feedline.formats.images import raw
from feedline.formats.images.pictures import Pictures
from feedline.steps.step import Example, Specs, Step
from feedline.targets import objects
from feedline.targets.kinds import Aligned, Mask, Matrix, Objects, Target
from feedline.targets.masks import MaskReader
from feedline.targets.matrices import WITH_SIZE, with_sizes
from feedline.targets.misplaced import judge
from feedline.transforms.decoding import ENCODED, Decode
from feedline.transforms.geometry.frame import ResizeMove
from feedline.transforms.geometry.plain import moved

PATHS = Spec(str)


@dataclass(frozen=True)
class FittingStep(Step):
    """From the image and a target as it is stored, to the target. A new `Matrix` takes the image alone."""

    op: Target
    decode: Decode | None
    """What makes the image's pixels, if the input is its file."""
    own_decode: Decode | None = None
    """The same for an aligned image."""
    classes: str | None = None
    """The dtype of a mask that is still to be read."""
    scale: int = 1
    chief_input = -1

    is_settled: bool = False
    """The user has said whether EXIF applies."""
    judges: Literal["stored", "made"] | None = None
    """The boxes are the user's own, or a function's, and no source has looked them over."""

    @property
    def is_first(self) -> bool:
        """Whether it reads the target as it is stored, and does not only check it again."""
        return bool(self.classes) or isinstance(self.op, Aligned)

    def __post_init__(self) -> None:
        if self.decode and self.decode.reduce and isinstance(self.op, Aligned):
            raise DataError(
                f"{self.place.title} cannot follow {self.decode!r}, which shrinks. Leave reduce out"
            )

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
            made = WITH_SIZE
        elif isinstance(self.op, Objects):
            made = stored
        elif self.classes:
            made = Spec(self.classes, size)
        else:
            made = ENCODED if self.own_decode else resized(stored, *size)
        return replace(self, inputs=inputs, outputs=(made,))

    def run(self, columns: Sequence[Column], samples: Samples) -> Sequence[Column]:
        image, column = columns[0], files_of(columns[-1], self.inputs[-1])
        turned: dict[int, int] = {}
        with samples.blaming(self.place.title):
            sizes = decoded = sizes_of(image, self.decode, samples.buffers, turned)
            if self.decode and self.decode.reduce:
                sizes = sizes_of(image, dataclasses.replace(self.decode, reduce=False), samples.buffers)
        if isinstance(self.op, Matrix):
            matrices = np.asarray(column.loaded(samples.buffers).values) if len(columns) > 1 else np.eye(3)
            reduction = np.eye(3) * np.c_[np.rint(sizes / decoded)[:, ::-1], np.ones(len(sizes))][:, None]
            return [Column(with_sizes(matrices @ reduction, *decoded.T), owned=True)]
        with samples.reading(column.paths).blaming(self.place.title):
            if isinstance(self.op, Mask) and self.classes:
                stored = ENCODED if self.inputs[1] == PATHS else self.inputs[1]
                column = Column(
                    MaskReader(self.op, np.dtype(self.classes)).read(column, stored, samples.buffers)
                )
            own_turned: dict[int, int] = {}
            own = sizes_of(column, self.own_decode, samples.buffers, own_turned)
            if self.is_settled and isinstance(self.op, Objects):  # some tools state the size as it is stored
                sideways = [
                    row for row, turn in turned.items() if turn > 4 and (own[row] == sizes[row, ::-1]).all()
                ]
                own = own.copy()
                own[sideways] = sizes[sideways]
            for row in np.flatnonzero((own != sizes * self.scale).any(axis=1) & own.all(axis=1)).tolist():
                raise RowError(row, self._misfit(image.take(np.array([row])), sizes[row], own[row]))
            if not self.is_settled:
                for row in sorted(turned | own_turned):
                    own_turn = own_turned.get(row) or self._mask_turn(columns[-1], row, samples.buffers)
                    self._check_turns(row, turned.get(row, 1), own_turn, own[row])
        if isinstance(self.op, Objects) and isinstance(column.values, Annotations):
            if self.judges:
                with samples.blaming(self.place.title):
                    judge(column.values, sizes, self.op, is_stored=self.judges == "stored")
            return [Column(objects.fitted(column.values, self.op, sizes, decoded))]
        if decoded is not sizes:
            assert isinstance(column.values, list)
            column = Column([_shrunk(*pair) for pair in zip(column.values, decoded.tolist(), strict=True)])
        return [column]

    def _mask_turn(self, stored: Column, row: int, buffers: Buffers) -> int:
        """The EXIF orientation of a mask's own file."""
        if not self.classes or self.inputs[1] not in (ENCODED, PATHS):
            return 1
        turned: dict[int, int] = {}
        sizes_of(files_of(stored, self.inputs[1]).take(np.array([row])), Decode(), buffers, turned)
        return turned.get(0, 1)

    def _check_turns(self, row: int, image_turn: int, own_turn: int, own_size: Array) -> None:
        """A target may have been made before or after EXIF turned its image. Only a change of size tells which."""
        size_tells = (image_turn > 4) != (own_turn > 4) and own_size[0] != own_size[1]
        if image_turn != own_turn and not size_tells:
            raise RowError(
                row,
                f"EXIF data turns the image (orientation {image_turn}) apart from its {self._kind}, which may have "
                "been made from the stored pixels or the upright ones. Begin with T.Decode(apply_exif=False) for "
                "the stored ones, or T.Decode(apply_exif=True) for the upright ones",
            )

    @property
    def _kind(self) -> str:
        return {Mask: "mask", Objects: "annotation"}.get(type(self.op), "aligned image")

    def _misfit(self, image: Column, size: Array, own: Array) -> str:
        kind = self._kind
        verb = "says" if isinstance(self.op, Objects) else "is"
        problem = f"the image is {size[0]}x{size[1]}, but its {kind} {verb} {own[0]}x{own[1]}"
        if self.decode:
            other = dataclasses.replace(self.decode, apply_exif=not self.decode.apply_exif, reduce=False)
            if (sizes_of(image, other, Buffers())[0] * self.scale == own).all():
                return (
                    f"{problem}, because the image's EXIF data turns it on its side. "
                    f"If the {kind} was made for that, begin with T.Decode(apply_exif={other.apply_exif})"
                    + ". If only its stated size is that of the stored pixels, pass apply_exif=True"
                    * (isinstance(self.op, Objects) and self.decode.apply_exif)
                )
        as_first = f", and the first pair's was {self.scale} times the image's size" * (self.scale > 1)
        return f"{problem}{as_first}. Give them sizes that fit, or leave the pair out"


def files_of(column: Column, spec: Spec) -> Column:
    """A column of paths as one of files."""
    if spec != PATHS or not isinstance(column.values, list):
        return column
    for row, text in enumerate(column.values):
        if " " in text and text.replace(" ", "").isdecimal():
            raise RowError(
                row, f"{text[:40]!r} is run-length code, not a path. Decode it to an array with map first"
            )
    return Column(Files(column.values))


def sizes_of(
    column: Column, decode: Decode | None, buffers: Buffers, turned: dict[int, int] | None = None
) -> Array:
    """The height and width of each image, of pixels or as `decode` would give it. See `Pictures.turned`."""
    if not decode:
        return image_sizes(column)
    sizes = np.empty((len(column), 2), np.int64)
    for rows, spans in column.spans(buffers):
        with renumbering(rows):
            if decode.mode == "raw":
                sizes[rows.start : rows.stop] = _raw_sizes(spans, decode)
                if turned is not None:
                    turns = (raw.orientation_of(spans[row], decode._decoding) for row in range(len(spans)))
                    turned.update((row, turn) for row, turn in zip(rows, turns, strict=True) if turn > 1)
                continue
            pictures = Pictures(spans, decode._decoding)
        sizes[rows.start : rows.stop] = np.column_stack([pictures.heights, pictures.widths])
        if turned is not None:
            turned.update((rows[row], orientation) for row, orientation in pictures.turned().items())
    return sizes


def _raw_sizes(spans: Spans, decode: Decode) -> Array:
    sizes = np.empty((len(spans), 2), np.int64)
    for row in range(len(spans)):
        try:
            sizes[row] = raw.size_of(spans[row], decode._decoding, decode.channels)
        except DataError as error:
            raise RowError(row, str(error)) from error.__cause__
    return sizes


def _shrunk(mask: Array, size: Sequence[int]) -> Array:
    return np.asarray(moved(mask[None, ..., None], [ResizeMove(size[0], size[1], "nearest")])[0][..., 0])
