"""From a Loader's arguments to the parts that it runs on."""

import os
from collections.abc import Sequence

from feedline.core.errors import listing
from feedline.dataset.dataset import Dataset
from feedline.dataset.inference import inferred_over
from feedline.formats.jpeg.index import SeekIndex
from feedline.loader.order import Order, Sampler, Sequential, Shuffled
from feedline.loader.packing import Packing, names_in
from feedline.plan.program import MIXED_COLUMNS
from feedline.plan.source import Source
from feedline.steps.step import Binder, Operation, Step
from feedline.transforms.containers import Mappable, bind_all, listed

_FOR_TORCH_SAMPLERS = {
    "SequentialSampler": "Leave it out",
    "RandomSampler": "Pass shuffle=True",
    "DistributedSampler": "Pass shuffle=True and a seed: a Loader shards by itself",
    "SubsetRandomSampler": "Load dataset.select(indices) with shuffle=True",
    "WeightedRandomSampler": "Use fl.samplers.Weighted(weights)",
    "BatchSampler": "Pass batch_size and last",
    "RASampler": "Use fl.samplers.Repeated()",
    "RepeatAugSampler": "Use fl.samplers.Repeated()",
}


def order_of(dataset: Dataset, shuffle: bool, sampler: object) -> Order:
    if sampler is None:
        return (Shuffled if shuffle else Sequential)(len(dataset))
    if not isinstance(sampler, Sampler):
        name = type(sampler).__name__
        remedy = _FOR_TORCH_SAMPLERS.get(name, "For an order of your own, load dataset.select(indices)")
        raise TypeError(
            f"sampler must be one of fl.samplers, which can shard and resume, not {name}. {remedy}"
        )
    return sampler._order(dataset)


def columns_for(dataset: Dataset, as_tuple: Packing | None, pads: bool) -> tuple[str, ...]:
    """The dataset's columns that are to be computed."""
    if pads and "valid" in dataset.columns:
        raise ValueError('last="pad" adds a column named "valid", but the dataset has one. Drop it with keep')
    if as_tuple is None:
        return tuple(dataset.columns)
    names = names_in(as_tuple)
    if pads and "valid" not in names:
        raise ValueError(
            'last="pad" repeats samples, so as_tuple must include "valid", which marks the real ones'
        )
    computed = [name for name in names if not (pads and name == "valid")]
    return dataset._known("as_tuple", computed) if computed else ()


def mixing_operations(dataset: Dataset, batch_ops: Mappable | None) -> tuple[Operation, ...]:
    if batch_ops is None or batch_ops in ([], ()):
        return ()
    if not set(MIXED_COLUMNS) <= set(dataset.columns):
        raise ValueError(
            f"batch_ops need the columns {listing(MIXED_COLUMNS)}, not {listing(dataset.columns)}"
        )
    return listed(batch_ops, "batch_ops")


def mixing_steps(source: Source, operations: Sequence[Operation]) -> list[Step]:
    binder = Binder(",".join(MIXED_COLUMNS), whole_batch=True)
    return inferred_over(source, bind_all(operations, binder), MIXED_COLUMNS) if operations else []


def kept_on_host(names: Sequence[str], mixes: bool, *, fuse: bool, resident: bool, skips: bool) -> list[str]:
    """The columns of which no step may be left to a device."""
    if resident and (mixes or skips):
        reason = (
            "batch_ops run on the CPU" if mixes else 'on_error="skip" would leave holes in the stored images'
        )
        raise ValueError(f"resident=True cannot be used here: {reason}. Leave one of them out")
    return [*(MIXED_COLUMNS if mixes else ()), *(() if fuse else names)]


def index_for(seek_index: bool | str | os.PathLike[str]) -> SeekIndex | None:
    if isinstance(seek_index, bool):
        return SeekIndex() if seek_index else None
    if not isinstance(seek_index, str | os.PathLike):
        raise TypeError(f"seek_index must be True, False or a folder, not {seek_index!r}")
    return SeekIndex(seek_index)
