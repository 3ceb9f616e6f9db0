"""Arguments that give a range to draw from: its two ends, or how far it spreads to either side."""

from collections.abc import Sequence
from typing import Annotated, Any, TypeAlias

from pydantic import AfterValidator, Field

MOST = 1e6
"""For angles, factors and places: far beyond any use, and far from overflow."""

Number: TypeAlias = Annotated[float, Field(ge=-MOST, le=MOST)]
FromZero: TypeAlias = Annotated[float, Field(ge=0, le=MOST)]


def range_of(most_ends: int) -> tuple[Any, ...]:
    """Annotates a sequence that holds one range or more, each with its lower end first."""
    return Field(min_length=2, max_length=most_ends), AfterValidator(_in_pairs)


def _in_pairs(ends: Sequence[float]) -> Sequence[float]:
    if any(least > most for least, most in zip(ends[::2], ends[1::2], strict=True)):
        raise ValueError("the lower end comes first")
    return ends


def bounds(given: float | Sequence[float], around: float = 0.0) -> tuple[float, ...]:
    return tuple(given) if isinstance(given, Sequence) else (around - given, around + given)
