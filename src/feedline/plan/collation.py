"""Batching a column whose rows may differ in shape: as a list, or padded to one size."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from feedline.batch.column import Column, image_sizes
from feedline.core.spec import Array
from feedline.plan.object_layouts import ObjectLayout
from feedline.plan.padding import Padding

VALID_PIXELS = "valid_pixels"


@dataclass(frozen=True)
class Collation:
    """The columns that are not simply stacked."""

    listed: Sequence[str] = ()
    padded: Mapping[str, Padding] = field(default_factory=dict)
    extent: str | None = None
    """The column from which `VALID_PIXELS` comes, if that is wanted: an image, all of which is valid, or `COVERAGE`."""
    objects: Mapping[str, ObjectLayout] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        """Those of the source's columns that it needs whole."""
        return [name for name in (*self.listed, *self.padded, self.extent) if name and name != VALID_PIXELS]

    def valid_pixels(self, columns: Mapping[str, Column]) -> Column:
        assert self.extent
        return (
            columns[self.extent] if self.extent == COVERAGE else all_valid(image_sizes(columns[self.extent]))
        )


COVERAGE = "<valid_pixels before collate>"
"""A bool for each pixel of the image, which is false where its own steps padded it."""


def all_valid(sizes: Array) -> Column:
    """These take no memory."""
    return Column([np.broadcast_to(True, size) for size in sizes.tolist()])
