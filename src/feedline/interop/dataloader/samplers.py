"""What can be told of a user's sampler without running it."""

from collections.abc import Iterator, Sequence, Sized
from typing import Any

import numpy as np
import torch

_MAX_NESTING = 16
_PLAIN_SAMPLERS = {
    *(f"torch.utils.data.sampler.{name}Sampler" for name in ("Batch", "Sequential", "Random")),
    *(f"torch.utils.data.sampler.{name}RandomSampler" for name in ("Subset", "Weighted")),
    "torch.utils.data.distributed.DistributedSampler",
    *(f"accelerate.data_loader.{name}" for name in ("BatchSamplerShard", "SkipBatchSampler")),
    "accelerate.data_loader.SeedableRandomSampler",
}


def walk_samplers(sampler: Any) -> Iterator[Any]:
    """Yield a sampler, and then the one that it wraps, and so on."""
    for _ in range(_MAX_NESTING):
        yield sampler
        if (sampler := getattr(sampler, "batch_sampler", getattr(sampler, "sampler", None))) is None:
            return


def find_attribute(sampler: Any, kind: type, *names: str) -> Any:
    """Return the first attribute of this type that a sampler or one inside it has under any of the names, or None."""
    values = (getattr(inner, name, None) for inner in walk_samplers(sampler) for name in names)
    return next((value for value in values if isinstance(value, kind)), None)


def set_epoch(sampler: Any, epoch: int) -> None:
    for inner in walk_samplers(sampler):
        if hasattr(inner, "set_epoch"):
            inner.set_epoch(epoch)


def get_epoch(sampler: Any) -> int | None:
    """Return the epoch that a sampler was last told, if it keeps that."""
    told = (getattr(inner, "epoch", None) for inner in walk_samplers(sampler) if hasattr(inner, "set_epoch"))
    return next((epoch for epoch in told if isinstance(epoch, int)), None)


def is_predetermined(sampler: Any) -> bool:
    """Return whether a sampler fixes its order with its first batch, so that no script can tell when it is read."""
    for inner in walk_samplers(sampler):
        if f"{type(inner).__module__}.{type(inner).__name__}" not in _PLAIN_SAMPLERS:
            return False
        draws_as_it_goes = isinstance(inner, torch.utils.data.RandomSampler) and (
            inner.replacement or inner.num_samples > len(inner.data_source)
        )
        if draws_as_it_goes and inner.generator is not None:
            return False
    return True


def count_skipped_samples(sampler: Any) -> int:
    """Return how many of this rank's samples Accelerate's `skip_first_batches` passes over."""
    batches = sum(getattr(inner, "skip_batches", 0) for inner in walk_samplers(sampler))
    ranks = (
        find_attribute(sampler, int, "num_processes") if find_attribute(sampler, bool, "split_batches") else 1
    )
    return int(batches * (find_attribute(sampler, int, "batch_size") or 0) // ranks)


def excludes_rows(batch_sampler: Any, length: int) -> bool:
    """Return whether some of a dataset's rows can never come, as far as the sampler shows."""
    *_, sampler = walk_samplers(batch_sampler)
    if hasattr(sampler, "weights"):
        return int(np.count_nonzero(sampler.weights)) < length
    if isinstance(indices := getattr(sampler, "indices", sampler), Sequence | np.ndarray | torch.Tensor):
        return len(np.unique(np.hstack([[], *indices]))) < length
    if (source := getattr(sampler, "data_source", getattr(sampler, "dataset", None))) is not None:
        return len(source) < length
    is_of_indices = sampler is not batch_sampler and isinstance(sampler, Sized)
    return is_of_indices and len(sampler) * getattr(sampler, "num_replicas", 1) < length
