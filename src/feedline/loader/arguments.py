"""Checking a Loader's arguments, and building from them the parts that it runs on."""

import functools
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ParamSpec, TypeAlias

from feedline.batch.user_values import refuse_dicts
from feedline.core.errors import format_list, refuse_url
from feedline.core.imports import import_extra
from feedline.engine.collate import VALID_PIXELS, Collation
from feedline.engine.dataset import Dataset
from feedline.engine.pipeline import Pipeline
from feedline.io.seek_index import SeekIndex
from feedline.loader.batch_ops import MIXED_COLUMNS, BatchOps
from feedline.loader.collate import Mode, find_pixel_pads
from feedline.loader.order import Last, Order, Sampler, Sequential, Shuffled
from feedline.loader.output import OutputConverter, OutputOptions
from feedline.loader.ranks import Ranks

Arguments = ParamSpec("Arguments")
AsTuple: TypeAlias = str | Sequence["AsTuple"]

_MAX_NESTING = 16
_TORCH_ARGUMENT_ADVICE = {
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
_TORCH_SAMPLER_ADVICE = {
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


def refuse_torch_arguments(init: Callable[Arguments, None]) -> Callable[Arguments, None]:
    """Make a constructor answer the keywords of torch's DataLoader with what to pass in their place."""

    @functools.wraps(init)
    def checked_init(*positional: Arguments.args, **keywords: Arguments.kwargs) -> None:
        if refused := [name for name in keywords if name in _TORCH_ARGUMENT_ADVICE]:
            advice = "".join(f"\n  {name}: {_TORCH_ARGUMENT_ADVICE[name]}." for name in refused)
            raise TypeError(
                f"fl.Loader does not take the arguments of torch's DataLoader.{advice}\n"
                "Or keep them all, with: from feedline.torch import DataLoader"
            )
        init(*positional, **keywords)

    return checked_init


def choose_columns(
    dataset: Dataset, required: Sequence[str], last: Last, modes: Mapping[str, Mode], batch_ops: BatchOps
) -> list[str]:
    """Return the columns to compute, of the dataset's and `VALID_PIXELS`. `required` are those of `as_tuple`."""
    added = {"valid": 'last="pad"'} if last == "pad" else {}
    available = [*dataset.columns]
    if find_pixel_pads(dataset, modes):
        added[VALID_PIXELS] = "Padding by collate"
        available.append(VALID_PIXELS)
    for name, cause in added.items():
        if name in dataset.columns:
            raise ValueError(
                f'{cause} adds a column named "{name}", but the dataset has one. Drop it with keep'
            )
    if required and last == "pad" and "valid" not in required:
        raise ValueError(
            'last="pad" repeats samples, so as_tuple must include "valid", which marks the real ones'
        )
    if not required or batch_ops.has_function:  # a function may read any column, and add the required ones
        return available
    if from_dataset := [name for name in required if name not in added]:
        dataset._require_columns("as_tuple", from_dataset)
    wanted = dict.fromkeys([*required, *(MIXED_COLUMNS if batch_ops.steps else ())])
    return [name for name in wanted if name in available]


def check_deliverable(dataset: Dataset, names: Sequence[str]) -> None:
    """Raise if these columns cannot be given in batches."""
    refuse_dicts({name: dataset.columns[name] for name in names})
    dataset._check_can_deliver(names)


def refuse_conflicts(collated: Collection[str], batch_ops: BatchOps, *, resident: bool, skips: bool) -> None:
    """Raise if `collate`, `batch_ops`, `resident` and `on_error` do not go together."""
    if resident and collated:
        problem = f"resident=True needs one size for all images, but collate takes {format_list(collated)}"
    elif batch_ops.has_transform and (mixed := [name for name in MIXED_COLUMNS if name in collated]):
        problem = f"batch_ops mix whole batches of one size, but collate takes {format_list(mixed)}"
    elif resident and batch_ops.steps:
        problem = "resident=True cannot be used here: batch_ops run on the CPU"
    elif resident and skips:
        problem = 'resident=True cannot be used here: on_error="skip" would leave holes in the stored images'
    else:
        return
    raise ValueError(f"{problem}. Leave one of them out")


def find_host_columns(
    names: Sequence[str], collation: Collation, batch_ops: BatchOps, *, fuse: bool
) -> list[str]:
    """Return the columns that workers must finish themselves, leaving no step to a device."""
    return [
        *collation.inputs,
        *(MIXED_COLUMNS if batch_ops.has_transform else ()),
        *(names if batch_ops.has_function or not fuse else ()),
    ]


def make_order(dataset: Dataset, shuffle: bool, sampler: object, batch_size: int, ranks: Ranks) -> Order:
    if sampler is None:
        return Shuffled(len(dataset)) if shuffle else Sequential(len(dataset))
    if not isinstance(sampler, Sampler):
        name = type(sampler).__name__
        advice = _TORCH_SAMPLER_ADVICE.get(name, "For an order of your own, see fl.samplers.FromFunction")
        raise TypeError(
            f"sampler must be one of fl.samplers, which can shard and resume, not {name}. {advice}"
        )
    _, world_size = ranks.resolve()
    return sampler._with_global_batch(batch_size * world_size)._make_order(dataset)


def make_seek_index(seek_index: bool | str | os.PathLike[str]) -> SeekIndex | None:
    if isinstance(seek_index, bool):
        return SeekIndex() if seek_index else None
    if not isinstance(seek_index, str | os.PathLike):
        raise TypeError(f"seek_index must be True, False or a folder, not {seek_index!r}")
    refuse_url(seek_index)
    return SeekIndex(seek_index)


def make_converter(pipeline: Pipeline, names: Sequence[str], options: OutputOptions) -> OutputConverter:
    """Build the converter for an output format, and import its framework only now."""
    if options.output == "numpy":
        return OutputConverter(pipeline, names)
    import_extra(options.output, extra=options.output)
    if options.output == "jax":
        from feedline.loader.jax import JaxOutput

        return JaxOutput(pipeline, names, options)
    from feedline.loader.device import DeviceOutput
    from feedline.loader.torch_output import TorchOutput

    return (TorchOutput if options.device is None else DeviceOutput)(pipeline, names, options)


def flatten_names(as_tuple: AsTuple, depth: int = 0) -> list[str]:
    """Check `as_tuple`, and return the distinct column names in it."""
    if isinstance(as_tuple, str):
        return [as_tuple]
    if not isinstance(as_tuple, list | tuple) or not as_tuple or depth > _MAX_NESTING:
        raise TypeError(f'as_tuple must hold column names, as in ("image", "label"), not {as_tuple!r:.80}')
    return list(dict.fromkeys(name for part in as_tuple for name in flatten_names(part, depth + 1)))


def arrange_columns(batch: Mapping[str, Any], as_tuple: AsTuple | None) -> Any:
    """Return the columns of a batch or a sample, nested as `as_tuple` is. The outermost level is always a tuple."""
    if as_tuple is None:
        return batch
    if isinstance(as_tuple, str):
        return (batch[as_tuple],)
    return tuple([batch[part] if isinstance(part, str) else _nest(batch, part) for part in as_tuple])


def split_samples(batch: Mapping[str, Any], as_tuple: AsTuple | None = None) -> list[Any]:
    """Split a batch into its samples, each a dict or what `as_tuple` asks for."""
    samples = (dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True))
    return [arrange_columns(sample, as_tuple) for sample in samples]


def _nest(batch: Mapping[str, Any], as_tuple: AsTuple) -> Any:
    if isinstance(as_tuple, str):
        return batch[as_tuple]
    return (list if isinstance(as_tuple, list) else tuple)(_nest(batch, part) for part in as_tuple)
