"""What a dataset's `set_format` and `set_transform` mean for feedline, which reads the rows beneath them."""

from collections.abc import Sequence

from feedline.core.errors import listing, warn
from feedline.sources.shards.arrow_schemas import Schema


def check_format(kind: object, options: object) -> None:
    if kind == "custom":
        raise ValueError(
            "The dataset has a transform, from set_transform or with_transform, which would be passed over. "
            "Give dataset.with_format(None), and map the steps over the result. To run the transform as it is, "
            "use fl.from_sequence"
        )
    if options:
        warn(
            f"The dataset's format, {options!r}, is not applied: rows are NumPy arrays of the stored dtypes, "
            'and Loader(output="torch") gives tensors. Clear it with with_format(None)'
        )


def shown_columns(schema: Schema, shown: Sequence[str] | None) -> list[str] | None:
    """Ours for the columns that the format shows, or None if it hides none."""
    names = [name for name, leaf in schema.fields.items() if shown is None or leaf.path[0] in shown]
    if not names and schema.fields:
        raise ValueError(
            f"The dataset's format hides {listing(schema.fields)}. Clear it with with_format(None)"
        )
    return names if len(names) < len(schema.fields) else None
