"""The splits that a command looks at."""

from feedline.dataset.dataset import Dataset
from feedline.sources import open as opening
from feedline.sources.paths import PathLike

WHOLE = "all"
"""What a report calls the rows of data that is not split."""


def one_split(path: PathLike, split: str | None) -> tuple[str, Dataset]:
    """By default the training split, or the first that there is."""
    split = split or next(iter(opening.survey(path).splits), None)
    return split or WHOLE, opening.open(path, split)


def by_name(splits: tuple[str, ...]) -> dict[str, str | None]:
    """For each split of a `Survey`, its name in a report and what `open` takes for it."""
    return {split: split for split in splits} or {WHOLE: None}
