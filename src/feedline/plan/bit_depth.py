"""Settling, for a whole column of image files, whether those with 16 bits use them all.

One file cannot tell a dark photo from a 12-bit scan. A column of them can.
"""

import contextlib
import functools

import numpy as np

from feedline.batch.samples import Samples
from feedline.core.errors import DataError
from feedline.formats.images import codecs, losses
from feedline.plan.source import Options, Source, loaded

_ROWS_SAMPLED = 32


class BitDepth:
    """Judges the one column of a source. No file is read until one with a narrow range is met."""

    def __init__(self, files: Source) -> None:
        self._files = files

    def fills_range(self) -> bool:
        """Whether images with a narrow range are exceptions, so that the highest 8 bits suit the column."""
        return self._verdict

    @functools.cached_property
    def _verdict(self) -> bool:
        read, length = self._files.reader(list(self._files.columns), Options()), len(self._files)
        narrow = wide = sampled = 0
        for rows in np.unique(np.linspace(0, length - 1, _ROWS_SAMPLED, dtype=np.int64))[:, None]:
            flaws: list[str] = []
            with contextlib.suppress(DataError):  # which is reported when the row is asked for
                (column,) = loaded(read, Samples(rows, rows, rows, seed=0)).values()
                assert isinstance(column.values, list | np.ndarray)
                with codecs.opened(content := bytes(column.values[0]), codecs.Decoding()) as image:
                    if has_16_bits := losses.is_16_bit(image, content):
                        codecs.pixels_of(content, codecs.Decoding(), flaws.append)
                sampled += 1
                narrow += bool(flaws)
                wide += has_16_bits and not flaws
        return narrow <= max(wide - 1, min(sampled - narrow, 1))
