"""The loader's saved state."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import numpy as np
import pydantic

from feedline.core.errors import warn
from feedline.dataset.dataset import Dataset
from feedline.loader.order.base import Order

_Natural = Annotated[int, pydantic.Field(ge=0)]


class Signature(pydantic.BaseModel, strict=True):
    """What a saved position depends on. States hold it, so the text of `_described` must never change."""

    length: int
    order: str
    steps: str

    @classmethod
    def of(cls, dataset: Dataset, order: Order, batch_ops: Sequence[object]) -> "Signature":
        described = "".join(map(_described, [dataset, *batch_ops]))
        steps = hashlib.blake2b(described.encode(errors="replace"), digest_size=8).hexdigest()
        return cls(length=len(dataset), order=order.describe(), steps=steps)


class State(pydantic.BaseModel, strict=True):
    version: Literal[1] = 1
    epoch: _Natural
    position: _Natural
    seed: _Natural
    fingerprint: Signature

    @classmethod
    def read(cls, saved: Mapping[str, Any]) -> "State":
        if not isinstance(saved, Mapping):
            raise TypeError(f"load_state_dict takes the dict that state_dict gave, not {saved!r:.80}")
        if isinstance(version := saved.get("version"), int) and version > 1:
            raise ValueError(f"The state has version {version}, from a later feedline. Upgrade to load it")
        try:
            return cls.model_validate(dict(saved))
        except pydantic.ValidationError as failure:
            error = failure.errors()[0]
            raise ValueError(
                f"This is not a Loader's state: {'.'.join(map(str, error['loc']))}: {error['msg'].lower()}. "
                "Pass the dict that state_dict gave"
            ) from None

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
        if self.fingerprint.steps != signature.steps:
            warn(
                "The dataset's steps have changed since the state was saved. The order goes on as it was, "
                "but the samples will differ"
            )


def _described(value: object) -> str:
    """What was done to the source. Neither its path nor a cache is part of that."""
    if isinstance(value, Dataset):
        return _described(
            [
                (call.name, *call.arguments.values())
                for call in value._calls[1:]
                if call.name not in ("cache", "with_classes")
            ]
        )
    if isinstance(value, list | tuple):
        return f"({','.join(map(_described, value))})"
    return hashlib.blake2b(value.tobytes()).hexdigest() if isinstance(value, np.ndarray) else repr(value)
