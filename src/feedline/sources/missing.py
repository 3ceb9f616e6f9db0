"""The one rule for files that are listed, or are plainly images, and cannot be delivered."""

from collections.abc import Mapping
from typing import Literal, TypeAlias, get_args

from feedline.core import checks
from feedline.core.errors import DataError

Missing: TypeAlias = Literal["error", "skip"]


class MissingFiles(DataError):
    """`problems` says, for the path of each file, what is wrong and how to mend it."""

    problems: Mapping[str, str] = {}


def check_missing(missing: Missing) -> Missing:
    return checks.one_of("missing", missing, get_args(Missing))


def refuse_missing(problems: Mapping[str, str], missing: Missing) -> None:
    """Raise `MissingFiles` if there are any, unless the user has chosen to skip them."""
    if check_missing(missing) == "error" and problems:
        path, problem = next(iter(problems.items()))
        others = f" {len(problems) - 1:,} more cannot be delivered." if len(problems) > 1 else ""
        error = MissingFiles(f'{path}: {problem}{others} To go on without, pass missing="skip".')
        error.problems = problems
        raise error
