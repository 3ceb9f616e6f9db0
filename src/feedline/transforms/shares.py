"""Random shares of a mixture."""

from typing import Annotated, TypeAlias

import numpy as np
from pydantic import Field

from feedline import kernels
from feedline.batch.draws import Draws
from feedline.core.spec import Array
from feedline.transforms.arguments import meaning

Alpha: TypeAlias = Annotated[float, Field(ge=1e-9, le=1e9), meaning("a number above 0, from 1e-9 to 1e9")]


def dirichlet(draws: Draws, alpha: float, parts: int) -> Array:
    """A row for each part, and a column for each sample. Each of two parts is Beta(alpha, alpha)."""
    shares = np.empty((parts, len(draws)))
    kernels.mixing.fill_dirichlet(shares, draws.integers(0, 1 << 53), float(alpha))
    return shares
