"""What `check` finds, and the words that the terminal and the page both use for it."""

from typing import Any, Literal, NotRequired, TypeAlias, TypedDict

GroupKind: TypeAlias = Literal["duplicates", "shared", "conflicts"]
RowKind: TypeAlias = Literal["unreadable", "suspect", "unpaired", "unknown_values"]
BoxKind: TypeAlias = Literal["empty_boxes", "outside_boxes", "repeated_boxes"]

_ROW_TITLES: dict[RowKind, str] = {
    "unreadable": "Unreadable",
    "suspect": "Possibly damaged",
    "unpaired": "Without a partner",
    "unknown_values": "Masks with values that are no class",
}
BOX_TITLES: dict[BoxKind, str] = {
    "empty_boxes": "Empty boxes",
    "outside_boxes": "Boxes outside their image",
    "repeated_boxes": "Repeated boxes",
}
GROUP_TITLES: dict[GroupKind, str] = {
    "duplicates": "Images repeated within a split",
    "shared": "Images shared between splits",
    "conflicts": "Images with conflicting labels",
}


class Location(TypedDict):
    split: str
    row: int
    path: str | None
    label: str | None


class Unreadable(TypedDict):
    split: str | None
    row: int | None
    """None when the whole split cannot be opened. A file that is missing has neither."""
    path: str | None
    error: str
    targets: NotRequired[list[str]]
    """The files of the row's masks and aligned images."""


class Box(Location):
    """`label` is the object's."""

    column: str
    object: int
    box: list[float]
    error: str


class Balance(TypedDict):
    imbalanced: bool
    largest: str
    smallest: str
    class_counts: dict[str, int]


class Findings(TypedDict):
    format: str
    rows: dict[str, int]
    unreadable: list[Unreadable]
    suspect: list[Unreadable]
    """Rows that load with a warning."""
    unpaired: NotRequired[list[Unreadable]]
    unknown_values: NotRequired[list[Unreadable]]
    """The first only for data with targets, and the second only if those are not all objects."""
    empty_boxes: NotRequired[list[Box]]
    outside_boxes: NotRequired[list[Box]]
    repeated_boxes: NotRequired[list[Box]]
    """These three only for data with objects."""
    duplicates: list[list[Location]]
    shared: list[list[Location]]
    conflicts: list[list[Location]]
    """Each inner list has the rows with one image."""
    balance: dict[str, Balance]


def row_titles(findings: Findings) -> dict[RowKind, str]:
    return {kind: title for kind, title in _ROW_TITLES.items() if kind in findings}


def box_titles(findings: Findings) -> dict[BoxKind, str]:
    return {kind: title for kind, title in BOX_TITLES.items() if kind in findings}


def files_in_words(location: Location | Unreadable) -> str:
    targets: Any = location.get("targets", [])
    return " with ".join(filter(None, [location["path"], *targets]))


def rows_in_words(findings: Findings) -> str:
    splits = ", ".join(f"{name} ({count:,} rows)" for name, count in findings["rows"].items())
    return f"{findings['format']}: {splits or 'no split can be opened'}"


def location_in_words(location: Location | Unreadable) -> str:
    if location["split"] is None:
        return "left out"
    return (
        f"the split {location['split']}"
        if location["row"] is None
        else f"{location['split']} row {location['row']}"
    )


def balance_in_words(balance: Balance) -> str:
    most, least = (balance["class_counts"][name] for name in (balance["largest"], balance["smallest"]))
    if most == least:
        return f"every class has {most:,}"
    return f"{balance['largest']} has the most, {most:,}, and {balance['smallest']} the fewest, {least:,}"


def imbalanced(findings: Findings) -> int:
    return sum(balance["imbalanced"] for balance in findings["balance"].values())


def some_of(group: list[Location], most: int) -> list[Location]:
    """The first row of each split and label, which are why the group is listed, and then the others."""
    firsts = {(location["split"], location["label"]): location["row"] for location in reversed(group)}
    return sorted(
        group, key=lambda location: firsts[location["split"], location["label"]] != location["row"]
    )[:most]
