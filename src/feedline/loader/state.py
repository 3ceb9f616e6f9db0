"""The state that a Loader saves, and the checks that it fits the Loader into which it is loaded."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import msgspec

from feedline.core.errors import warn
from feedline.engine.dataset import Dataset
from feedline.engine.identity import Fingerprint, NameFingerprint
from feedline.loader.order import Order

_Natural = Annotated[int, msgspec.Meta(ge=0)]


class Signature(msgspec.Struct):
    """What a saved position depends on, and what ranks must agree on."""

    length: int
    order: str
    steps: str
    rows: str | None = None
    """A hash of which rows the dataset has, in order. Version 1 lacks it, and hashed its steps in another way."""

    @classmethod
    def from_dataset(cls, dataset: Dataset, order: Order, batch_ops: Sequence[object]) -> "Signature":
        steps = NameFingerprint([_list_steps(dataset), *batch_ops]).digest[:16]
        tables, indices = dataset._pipeline.locate_rows()
        rows = Fingerprint([[table.describe_rows() for table in tables], indices]).digest[:16]
        return cls(length=len(dataset), order=order.describe(), steps=steps, rows=rows)


class State(msgspec.Struct, kw_only=True):
    """A position in an epoch, counted over all ranks. Every version that was ever saved must keep loading."""

    version: Literal[1, 2] = 2
    epoch: _Natural
    position: _Natural
    seed: _Natural
    fingerprint: Signature

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "State":
        if not isinstance(saved, Mapping):
            raise TypeError(f"load_state_dict takes the dict that state_dict gave, not {saved!r:.80}")
        if isinstance(version := saved.get("version"), int) and version > 2:
            raise ValueError(f"The state has version {version}, from a later feedline. Upgrade to load it")
        try:
            return msgspec.convert(dict(saved), cls)
        # msgspec indexes an array as if it were a dict, and fails on text that is not valid Unicode.
        except (msgspec.ValidationError, IndexError, TypeError, UnicodeError) as error:
            raise ValueError(
                f"This is not a Loader's state: {error}. Pass the dict that state_dict gave"
            ) from None

    def to_dict(self) -> dict[str, Any]:
        return dict(msgspec.to_builtins(self))

    def check(self, signature: Signature, explicit_seed: int | None, epoch_length: int) -> None:
        """Refuse a loader on which the saved position would mean other samples."""
        for what, saved, now in (
            ("a dataset of length", self.fingerprint.length, signature.length),
            ("the order", self.fingerprint.order, signature.order),
            ("the seed", self.seed, self.seed if explicit_seed is None else explicit_seed),
        ):
            if saved != now:
                raise ValueError(
                    f"The state was saved with {what} {saved!r}, but this loader has {now!r}, so samples "
                    "would be repeated or missed. Build it as before, or start afresh with "
                    f"set_epoch({self.epoch})"
                )
        if self.position > epoch_length:
            raise ValueError(f"The state is damaged: its position {self.position} is past {epoch_length}")
        if self.fingerprint.rows not in (None, signature.rows):
            raise ValueError(
                "The state was saved with other rows, or the same in another order, as after a split with another "
                "seed. Held-out samples could be trained on. Build the dataset as before, or start afresh with "
                f"set_epoch({self.epoch})"
            )
        if self.version > 1 and self.fingerprint.steps != signature.steps:
            warn(
                "The dataset's steps have changed since the state was saved. The order goes on as it was, "
                "but the samples will differ"
            )


def _list_steps(dataset: Dataset) -> list[object]:
    """Return the calls that change samples. Those that open files, choose rows or cache them do not."""
    return [
        _list_steps(call.arguments["other"]) if call.name == "concat" else call
        for call in dataset._calls[1:]
        if call.name not in ("cache", "with_classes", "select", "split", "folds")
    ]
