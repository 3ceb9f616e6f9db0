"""How many rows each class has."""

from collections import Counter
from collections.abc import Sequence

from feedline.dataset.find_columns import Label, class_name, label_of, values_of
from feedline.tools.sweep import Piece


def labels_in(name: str, piece: Piece) -> list[Label]:
    return [*map(label_of, values_of(piece.columns[name]))]


def class_counts(labels: Counter[Label], classes: Sequence[str] | None) -> dict[str, int]:
    """By name, in the order of the labels, with the classes that have no rows."""
    counts: Counter[str] = Counter()
    for label in sorted(
        {*labels, *range(len(classes or ()))}, key=lambda each: (isinstance(each, str), each)
    ):
        counts[class_name(label, classes)] += labels[label]
    return dict(counts)
