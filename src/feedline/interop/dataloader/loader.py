"""The `DataLoader` class, which chooses how each of its iterators will make batches."""

import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import msgspec
import torch
from torch.utils.data import ConcatDataset, IterableDataset, Subset, default_collate

from feedline.core import checks
from feedline.core.errors import warn
from feedline.core.machine import count_usable_cpus
from feedline.engine.dataset import Dataset
from feedline.interop.dataloader import accelerate, samplers
from feedline.interop.dataloader.engine import Engine, collate_columns
from feedline.interop.dataloader.iterators import InlineIterator, Memory, ThreadsIterator, WorkersIterator
from feedline.interop.dataloader.state import State
from feedline.interop.recording import recorder
from feedline.interop.torchvision_ops import NotTranslatedError, get_callable_name

Sample = TypeVar("Sample", covariant=True)

TorchLoader = torch.utils.data.DataLoader
_living: "weakref.WeakSet[Memory]" = weakref.WeakSet()


class _Route(NamedTuple):
    """How an iterator makes its batches. With no engine, they are recorded."""

    engine: Engine | None
    reason: str = ""
    """Why they are not fused, or not on threads."""


class DataLoader(TorchLoader[Sample]):
    """A drop-in replacement for `torch.utils.data.DataLoader` that loads images faster.

    torchvision's datasets and transforms run fused. Code of your own runs where torch would run it, and gives the
    batches that it would there, with feedline's kernels beneath Pillow and OpenCV. `explain()` says which is which.

    It takes all of torch's arguments, with their meanings there. These mean more.

    Args:
        dataset: Any dataset that torch takes, or a feedline Dataset, whose batches are dicts of tensors.
        num_workers: The number of worker processes, or of threads for batches that need none of your code.
        fuse: Whether to fuse torchvision's datasets, which is quickest. Random steps then have torchvision's
            distributions, but not its numbers. By default they are fused, unless the loader reads image files and
            has a `generator`, which is how scripts keep two loaders' crops in step.

    Notes:
        Fused batches: `ImageFolder`, CIFAR, MNIST, `CocoDetection` and VOC are fused, also in a `Subset` or
        `ConcatDataset`. Every transform must be torchvision's (0.19 to 0.29), timm's (0.9 to 1.1) or feedline's,
        and the last must give a tensor. With a `collate_fn`, a `worker_init_fn` or a `timeout` they run in torch's
        workers. With `num_workers=0` each batch is made when you ask for it, on all this rank's CPUs. A batch that
        fails when fused is recorded instead, with a warning.

        Their draws come from the seed that torch takes for each iterator, so seeding torch again repeats them. Each
        rank of a `DistributedSampler` has its own. Under Trainer they come from its sampler's seed and the epoch.
        If you keep two loaders in step through `torch.manual_seed` and only one is fused, a warning says to pass
        `fuse=False`.

        Colour steps and warps on tensors have Pillow's arithmetic when fused. That would show with fixed
        parameters, so such pipelines are recorded. Boxes and masks are fused under
        `wrap_dataset_for_transforms_v2`, with `target_keys` among `image_id`, `boxes`, `labels` and `masks`. A crop
        needs a `SanitizeBoundingBoxes` after it. A batch with a box outside its image is recorded, and so is an
        evaluation pipeline that resizes masks.

        Recorded batches: a file is checked when it is loaded, and a doubtful one is left to its library, so errors
        do not move. Nothing stays patched once a batch is made, and other threads are not affected. A patch is used
        only after it has given the installed library's results on test images, and never over someone else's. On a
        machine's first run, nothing is recorded until the kernels have compiled.

        On Linux, workers reuse shared memory outside `/dev/shm`. A batch stays valid while you keep any view of it,
        but `is_shared()` is False. What `torch.stack` makes in a `collate_fn` cannot grow by `resize_`.

        Resuming: a state holds the workers' random generators. Save your own process's too, as you would under
        torch. A state that was saved on an epoch's last batch goes on with the next epoch, unless you call
        `set_epoch` with the saved one, which is then empty. The sampler is run again up to the saved step, and it
        is an error if it gives other indices. An `IterableDataset`, or a loader with `in_order=False`, begins its
        epoch again, with a warning.
    """

    # Lightning makes a loader again from the signature and from `vars`, so both keep torch's names.
    # Private names are mangled, as users' subclasses have an `_epoch` or a `_dataset` of their own.
    fuse: bool | None = None

    def __init__(self, *args: Any, fuse: bool | None = None, **kwargs: Any) -> None:
        if not isinstance(fuse, bool | None):
            raise TypeError(f"fuse must be True, False or None, not {fuse!r}")
        super().__init__(*args, **kwargs)
        self.fuse = self.fuse if fuse is None else fuse

    @property
    def worker_init_fn(self) -> Any:
        # Accelerate reads this only to build a loader of its own from this one's parts.
        if sys._getframe(1).f_globals.get("__name__") == accelerate.MODULE:
            accelerate.expect_copy(self, DataLoader)
        if "worker_init_fn" not in vars(self):  # a subclass may skip `__init__`, and have a `__getattr__`
            raise AttributeError("worker_init_fn")
        return vars(self)["worker_init_fn"]

    @worker_init_fn.setter
    def worker_init_fn(self, function: Any) -> None:
        vars(self)["worker_init_fn"] = function

    def __len__(self) -> int:
        self.__memory.progress.length = length = super().__len__()
        return length

    def set_epoch(self, epoch: int) -> None:
        """Tell the sampler, the dataset and `T.ByEpoch` which epoch is next. A position restored in it is kept.

        Args:
            epoch: The epoch's number, from 0.
        """
        self._announce_epoch(checks.require_int("epoch", epoch))
        if hasattr(self.dataset, "set_epoch"):  # scripts call that themselves only if their loader has none
            self.dataset.set_epoch(epoch)

    def _announce_epoch(self, epoch: int) -> None:
        self.__memory.progress.set_epoch(epoch)
        samplers.set_epoch(self._index_sampler, epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the place after the last batch received, as a dict that JSON can hold."""
        return msgspec.structs.asdict(self.__memory.progress.save(self)) if self.__can_resume else {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next iterator go on from a saved state.

        Args:
            state_dict: What `state_dict()` returned. The batch size and the world size must be as they were.
        """
        if self.__can_resume:
            self.__memory.progress.load(self, State.from_dict(state_dict))
            self._iterator = None  # persistent workers have drawn since
        else:
            warn("This loader begins its epoch again: only one with indices and in_order=True can resume")

    def explain(self) -> str:
        """Describe what is fused or recorded, and why. The counts of calls are of the batches so far."""
        engine, reason = self.__choose_route()
        place = f"in torch's {self.num_workers} worker processes" if self.num_workers else "in this process"
        calls = [*recorder.describe_calls(self.__memory.calls)]
        if not engine:
            if obstacle := recorder.find_obstacle():
                return f"Unchanged, {place}, as {obstacle}. It is not fused: {reason}"
            return "\n  ".join([f"Recorded, {place}: {reason}", *calls])
        threads = self.__memory.engines.threads
        heading = f"Fused, {place}, as {reason}" if reason else f"Fused, on {threads} threads"
        return "\n  ".join([heading, *engine.explain(), *calls])

    def _get_iterator(self) -> Any:
        (engine, reason), memory = self.__choose_route(), self.__memory
        iterator: Any
        if engine and not reason:
            iterator = ThreadsIterator(self, memory, engine, self.__collate)
        elif self.num_workers:
            self.check_worker_number_rationality()
            if engine:
                engine.warm_up()
            else:
                recorder.Recorder(memory.engines.index).warm_up()
            iterator = WorkersIterator(self, memory, bool(engine), self.__collate)
        else:
            iterator = InlineIterator(self, memory, bool(engine), self.__collate)
        self.__warn_of_twin(iterator._base_seed, engine)
        return iterator

    @functools.cached_property
    def __memory(self) -> Memory:
        return Memory()

    @property
    def __can_resume(self) -> bool:
        return not isinstance(self.dataset, IterableDataset) and getattr(self, "in_order", True)

    @property
    def __collate(self) -> Callable[[Any], Any]:
        is_ours = self.collate_fn is default_collate and holds_feedline_dataset(self.dataset)
        return collate_columns if is_ours else self.collate_fn

    def __choose_route(self) -> _Route:
        engines, stacks = self.__memory.engines, self.__collate in (default_collate, collate_columns)
        try:
            if self.batch_sampler is None or isinstance(self.dataset, IterableDataset):
                raise NotTranslatedError("it has no batches of indices")
            if self.fuse is False and not holds_feedline_dataset(self.dataset):
                raise NotTranslatedError("fuse=False")
            snapshot = engines.refresh(self.dataset)
            if (
                self.fuse is None
                and self.generator is not None
                and any(part.may_have_twin for part in snapshot.parts)
            ):
                raise NotTranslatedError(
                    "it has a generator, so it keeps torch's random numbers. Pass fuse=True"
                )
            engines.batch_size = samplers.find_attribute(self.batch_sampler, int, "batch_size") or 1
            engines.threads = self.num_workers or count_usable_cpus()
            engine = engines.get(stacks)
        except NotTranslatedError as error:
            return _Route(None, str(error))
        mixes_rows = any(part.source.mixes_rows for part in snapshot.parts)
        if mixes_rows and samplers.excludes_rows(self.batch_sampler, len(snapshot)):
            raise ValueError(
                "The sampler leaves some rows out, but a step such as Mosaic takes partners from all rows, so those "
                "would leak in. Choose the rows with select before map"
            )
        reasons = {
            "some steps are in Python": engine.runs_python,
            f"it has a collate_fn ({get_callable_name(self.collate_fn)})": not stacks,
            "torch stacks its samples": not engine.stacks,
            "it has a worker_init_fn": self.num_workers and self.worker_init_fn,
            "it has a timeout": self.timeout,
            "num_workers is 0": not (self.num_workers or isinstance(self.dataset, Dataset)),
        }
        return _Route(engine, next((reason for reason, holds in reasons.items() if holds), ""))

    def __warn_of_twin(self, seed: int, engine: Engine | None) -> None:
        """Warn if a script seems to seed two loaders alike for equal crops, and only one of them is fused."""
        may_be_twin = not engine or any(part.may_have_twin for part in engine.parts)
        if not (self.fuse is None and may_be_twin and samplers.is_predetermined(self.batch_sampler)):
            return
        length = super().__len__()
        self.__memory.last_epoch = seed, length, bool(engine)
        _living.add(self.__memory)
        if any(other.last_epoch == (seed, length, not engine) for other in _living):
            warn(
                "Two loaders of one length have drawn the same seed, but only one is fused, so their random steps "
                "differ. If they must crop alike, pass fuse=False to both, and otherwise fuse=True"
            )


_signature = inspect.signature(TorchLoader.__init__)
_fuse = inspect.signature(DataLoader.__init__).parameters["fuse"]
vars(DataLoader.__init__)["__signature__"] = _signature.replace(
    parameters=[*_signature.parameters.values(), _fuse]
)


def holds_feedline_dataset(dataset: Any) -> bool:
    if isinstance(dataset, Subset | ConcatDataset):
        return holds_feedline_dataset(dataset.dataset if isinstance(dataset, Subset) else dataset.datasets[0])
    return isinstance(dataset, Dataset)
