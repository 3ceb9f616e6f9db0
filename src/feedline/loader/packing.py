"""`as_tuple`: the columns of a batch, arranged as the training loop unpacks them."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

Packing: TypeAlias = str | Sequence["Packing"]
_DEEPEST = 16


def names_in(packing: Packing, depth: int = 0) -> list[str]:
    if isinstance(packing, str):
        return [packing]
    if not isinstance(packing, list | tuple) or not packing or depth > _DEEPEST:
        raise TypeError(f'as_tuple must hold column names, as in ("image", "label"), not {packing!r:.80}')
    return list(dict.fromkeys(name for part in packing for name in names_in(part, depth + 1)))


def packed(batch: Mapping[str, Any], packing: Packing | None) -> Any:
    if packing is None:
        return batch
    return tuple(_nested(batch, part) for part in ([packing] if isinstance(packing, str) else packing))


def _nested(batch: Mapping[str, Any], packing: Packing) -> Any:
    if isinstance(packing, str):
        return batch[packing]
    return (list if isinstance(packing, list) else tuple)(_nested(batch, part) for part in packing)
