"""From a Loader's arguments to the parts that it runs on."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeAlias

from feedline.core.errors import format_list, refuse_url
from feedline.core.imports import import_extra
from feedline.engine.collate import VALID_PIXELS
from feedline.engine.columns import inferred_over
from feedline.engine.dataset import Dataset
from feedline.engine.pipeline import Pipeline
from feedline.engine.plan import MIXED_COLUMNS
from feedline.engine.source import Source
from feedline.io.seek_index import SeekIndex
from feedline.loader.batch_ops import BatchOps, check, has_function, mixes_labels
from feedline.loader.order import Order, Sampler, Sequential, Shuffled
from feedline.loader.output import OutputConverter, OutputOptions
from feedline.loader.ranks import Ranks
from feedline.ops.containers import Mappable, bind_all, listed
from feedline.ops.step import KeyAllocator, Operation, Step

Arguments = ParamSpec("Arguments")

_INSTEAD = {
    "num_workers": "Pass workers, or leave it out to use this rank's CPUs",
    "drop_last": 'Pass last="drop"',
    "pin_memory": 'Pass device="cuda", which pins and copies',
    "pin_memory_device": "Pass device, which pins and copies",
    "collate_fn": "Pass collate, or batch_ops for MixUp and CutMix",
    "generator": "Pass seed",
    "worker_init_fn": "Pass seed, and give your own steps an rng parameter",
    "batch_sampler": "Pass batch_size, last and one of fl.samplers as sampler",
    "multiprocessing_context": 'Pass executor="processes"',
    "persistent_workers": "Leave it out",
    "prefetch_factor": "Leave it out, as workers decides how far it reads ahead",
    "timeout": "Leave it out",
    "in_order": "Leave it out, as batches always come in order",
}

AsTuple: TypeAlias = str | Sequence["AsTuple"]
_DEEPEST = 16


_FOR_TORCH_SAMPLERS = {
    "SequentialSampler": "Leave it out",
    "RandomSampler": "Pass shuffle=True",
    "DistributedSampler": "Pass shuffle=True and a seed: a Loader shards by itself",
    "SubsetRandomSampler": "Load dataset.select(indices) with shuffle=True",
    "WeightedRandomSampler": "Use fl.samplers.Weighted(weights)",
    "BatchSampler": "Pass batch_size and last",
    "GroupedBatchSampler": "Use fl.samplers.AspectBuckets(buckets)",
    "RASampler": "Use fl.samplers.Repeated()",
    "RepeatAugSampler": "Use fl.samplers.Repeated()",
}


def explaining_torchs_arguments(init: Callable[Arguments, None]) -> Callable[Arguments, None]:
    @functools.wraps(init)
    def checked(*positional: Arguments.args, **keywords: Arguments.kwargs) -> None:
        if advice := [f"{name}: {_INSTEAD[name]}." for name in keywords if name in _INSTEAD]:
            raise TypeError(
                "\n  ".join(["fl.Loader does not take the arguments of torch's DataLoader.", *advice])
                + "\nOr keep them all, with: from feedline.torch import DataLoader"
            )
        init(*positional, **keywords)

    return checked


def names_in(as_tuple: AsTuple, depth: int = 0) -> list[str]:
    if isinstance(as_tuple, str):
        return [as_tuple]
    if not isinstance(as_tuple, list | tuple) or not as_tuple or depth > _DEEPEST:
        raise TypeError(f'as_tuple must hold column names, as in ("image", "label"), not {as_tuple!r:.80}')
    return list(dict.fromkeys(name for part in as_tuple for name in names_in(part, depth + 1)))


def arranged(batch: Mapping[str, Any], as_tuple: AsTuple | None) -> Any:
    if as_tuple is None:
        return batch
    return tuple(_nested(batch, part) for part in ([as_tuple] if isinstance(as_tuple, str) else as_tuple))


def samples_in(batch: Mapping[str, Any], as_tuple: AsTuple | None) -> list[Any]:
    return [
        arranged(dict(zip(batch, row, strict=True)), as_tuple) for row in zip(*batch.values(), strict=True)
    ]


def _nested(batch: Mapping[str, Any], as_tuple: AsTuple) -> Any:
    if isinstance(as_tuple, str):
        return batch[as_tuple]
    return (list if isinstance(as_tuple, list) else tuple)(_nested(batch, part) for part in as_tuple)


def order_of(dataset: Dataset, shuffle: bool, sampler: object, batch_size: int, ranks: Ranks) -> Order:
    if sampler is None:
        return (Shuffled if shuffle else Sequential)(len(dataset))
    if not isinstance(sampler, Sampler):
        name = type(sampler).__name__
        remedy = _FOR_TORCH_SAMPLERS.get(name, "For an order of your own, load dataset.select(indices)")
        raise TypeError(
            f"sampler must be one of fl.samplers, which can shard and resume, not {name}. {remedy}"
        )
    return sampler._with_global_batch(batch_size * ranks.resolve()[1])._make_order(dataset)


def columns_for(
    dataset: Dataset,
    as_tuple: AsTuple | None,
    pads: bool,
    pads_pixels: bool,
    batch_steps: Sequence[Step] = (),
) -> tuple[str, ...]:
    """The columns that are to be computed: the dataset's, and `VALID_PIXELS` if collate adds that.

    A function in `batch_ops` may read any, and add those that `as_tuple` names.
    """
    for adds, name, adder in (pads, "valid", 'last="pad"'), (pads_pixels, VALID_PIXELS, "Padding by collate"):
        if adds and name in dataset.columns:
            raise ValueError(
                f'{adder} adds a column named "{name}", but the dataset has one. Drop it with keep'
            )
    added = (VALID_PIXELS,) * pads_pixels
    if as_tuple is None:
        return (*dataset.columns, *added)
    names = names_in(as_tuple)
    if pads and "valid" not in names:
        raise ValueError(
            'last="pad" repeats samples, so as_tuple must include "valid", which marks the real ones'
        )
    if has_function(batch_steps):
        return (*dataset.columns, *added)
    computed = tuple(name for name in names if not (pads and name == "valid"))
    if own := [name for name in computed if name not in added]:
        dataset._known("as_tuple", own)
    return computed


def batch_operations(batch_ops: Mappable | None) -> tuple[Operation, ...]:
    return () if batch_ops is None or batch_ops in ([], ()) else listed(batch_ops, "batch_ops")


def batch_steps(dataset: Dataset, operations: Sequence[Operation]) -> tuple[Step, ...]:
    steps = bind_all(operations, KeyAllocator(",".join(MIXED_COLUMNS), whole_batch=True))
    if has_function(steps):
        check(steps)
    if mixes_labels(steps) and not set(MIXED_COLUMNS) <= set(dataset.columns):
        raise ValueError(
            f"batch_ops need the columns {format_list(MIXED_COLUMNS)}, not {format_list(dataset.columns)}"
        )
    if mixes_labels(steps) and dataset._followers:
        raise ValueError(
            f"The targets {format_list(dataset._followers)} cannot follow batch_ops. Drop them with keep"
        )
    return steps


def mixing_steps(source: Source, steps: Sequence[Step]) -> list[Step]:
    """With no function among them, their specs are known, and they mix the batch where it lies."""
    return inferred_over(source, steps, MIXED_COLUMNS) if steps and not has_function(steps) else []


def with_functions(
    dataset: Dataset, delivered: Source, steps: Sequence[Step], as_tuple: AsTuple | None
) -> BatchOps | None:
    if not has_function(steps):
        return None
    specs = dataset.columns
    targets = [*dataset._followers, *[VALID_PIXELS] * (VALID_PIXELS not in specs)]
    permuted = [name for name, spec in specs.items() if delivered.columns[name].layout != spec.layout]
    return BatchOps(steps, specs.get("image"), targets, permuted, names_in(as_tuple) if as_tuple else ())


def kept_on_host(
    names: Sequence[str], steps: Sequence[Step], *, fuse: bool, resident: bool, skips: bool
) -> list[str]:
    """The columns of which no step may be left to a device."""
    if resident and (steps or skips):
        reason = (
            "batch_ops run on the CPU" if steps else 'on_error="skip" would leave holes in the stored images'
        )
        raise ValueError(f"resident=True cannot be used here: {reason}. Leave one of them out")
    return [
        *(MIXED_COLUMNS if mixes_labels(steps) else ()),
        *(names if has_function(steps) or not fuse else ()),
    ]


def index_for(seek_index: bool | str | os.PathLike[str]) -> SeekIndex | None:
    if isinstance(seek_index, bool):
        return SeekIndex() if seek_index else None
    if not isinstance(seek_index, str | os.PathLike):
        raise TypeError(f"seek_index must be True, False or a folder, not {seek_index!r}")
    refuse_url(seek_index)
    return SeekIndex(seek_index)


def delivery_to(destination: OutputOptions, pipeline: Pipeline, names: Sequence[str]) -> OutputConverter:
    if destination.output == "numpy":
        return OutputConverter(pipeline, names)
    import_extra(destination.output, extra=destination.output)
    if destination.output == "jax":
        from feedline.loader.jax import JaxOutput

        return JaxOutput(pipeline, names, destination)
    from feedline.loader.device import DeviceOutput
    from feedline.loader.torch_output import TorchOutput

    return (TorchOutput if destination.device is None else DeviceOutput)(pipeline, names, destination)
