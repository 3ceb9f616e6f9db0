"""What to pass a Loader in place of the arguments of torch's DataLoader."""

import functools
from collections.abc import Callable
from typing import ParamSpec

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
