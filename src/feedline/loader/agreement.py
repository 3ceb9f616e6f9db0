"""Checking that the ranks of one Loader go through one order, without ever waiting for each other.

Each rank posts what it does to the process group's store. The first value for a key stands, and a rank whose own
differs raises. That takes a few calls an epoch, and nothing happens if the other ranks never come.
"""

import inspect
import json
import os
from collections import Counter
from collections.abc import Mapping

from feedline.core.keys import key_of
from feedline.loader.process_group import ProcessGroup

_STEPS_OF_TRAINING = 16
"""A pass with fewer may be one rank's look at the data, so where it begins is not compared."""
_FINISHED = "finished it"
_SETUP_REMEDIES = {
    "seed": "Give every rank the same seed. Each still gets its own samples and draws",
    "order": "Give every rank the same shuffle and sampler",
    "batch_size": "Give every rank the same batch_size",
    "last": "Give every rank the same last",
    "rows": "Open and split the dataset alike on every rank. If each rank has data of its own, pass world_size=1",
}
_LOOK_REMEDY = "Look at a batch with loader.peek(), or call loader.set_epoch(epoch) before each epoch"

_loaders_by_site: Counter[int] = Counter()


class Agreement:
    """One Loader's side of the comparison. Other ranks' Loaders are matched by the lines that built them."""

    def __init__(self) -> None:
        frame, lines = inspect.currentframe(), []
        while frame := frame and frame.f_back:
            lines.append(f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}")
        self._site = key_of(*lines)
        self._group: ProcessGroup | None = None
        self._prefix = ""
        self._has_trained = False
        self._epoch_set: int | None = None
        """The last that `set_epoch` was given, which makes what a rank did before it irrelevant."""
        self._endings: Counter[str] = Counter()
        """How often each epoch has ended on this rank."""

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_group": None, "_prefix": "", "_has_trained": False, "_endings": Counter()}

    def join(self, group: ProcessGroup, setup: Mapping[str, object]) -> None:
        """Compare what must be equal on all ranks. `setup` has the keys of `_SETUP_REMEDIES`."""
        if not self._prefix:
            _loaders_by_site[self._site] += 1
            restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # torchrun's store may outlive one
            self._prefix = f"feedline/{restarts}/{self._site}/{_loaders_by_site[self._site]}"
        theirs = json.loads(group.set_default(f"{self._prefix}/setup", json.dumps(setup)))
        for name, remedy in _SETUP_REMEDIES.items():
            if theirs[name] != setup[name]:
                raise ValueError(
                    f"The ranks differ in their {name}, so samples would be repeated and missed: rank {group.rank} "
                    f"has {setup[name]}, and another has {theirs[name]}. {remedy}"
                )
        self._group = group

    def note_set_epoch(self, epoch: int) -> None:
        self._has_trained &= self._epoch_set is not None
        self._epoch_set = epoch

    def take_step(self, epoch: int, start: int, step: int, is_last: bool) -> None:
        """This rank is given its batch number `step`, from 1, of a pass that began at the position `start`."""
        if not self._group:
            return
        if not self._has_trained and (step == _STEPS_OF_TRAINING or (is_last and step > 1)):
            ours = f"position {start:,} of epoch {epoch}"
            if (
                theirs := self._group.set_default(f"{self._prefix}/start/{self._epoch_set is None}", ours)
            ) != ours:
                raise ValueError(
                    f"Rank {self._group.rank} began at {ours}, and another at {theirs}, so samples would be "
                    f"repeated and missed. Load a saved state on every rank. {_LOOK_REMEDY}"
                )
            self._has_trained = True
        if step.bit_count() == 1:  # so that the news of a rank that has moved on comes before the epoch ends
            theirs = self._group.get(self._ending_key(epoch)) or _FINISHED
            if theirs != _FINISHED and int(theirs.split()[-1]) < step:
                self._end_epoch(epoch, "is still in it")

    def finish_epoch(self, epoch: int) -> None:
        if self._group:
            self._end_epoch(epoch, _FINISHED)

    def leave_epoch(self, rank: int, epoch: int, steps: int) -> None:
        """This rank goes on to the next epoch after so many steps of this one, with no `set_epoch` between."""
        if not self._group:
            raise ValueError(
                f"Rank {rank} left an epoch unfinished, as next(iter(loader)) does, and would go on to the next. "
                f"Unless every rank did the same, samples would be repeated and missed. {_LOOK_REMEDY}"
            )
        self._end_epoch(epoch, f"left it after step {steps}")

    def _ending_key(self, epoch: int) -> str:
        name = f"{epoch}/{self._epoch_set}"
        return f"{self._prefix}/end/{name}/{self._endings[name]}"

    def _end_epoch(self, epoch: int, ours: str) -> None:
        assert self._group
        if (theirs := self._group.set_default(self._ending_key(epoch), ours)) != ours:
            raise ValueError(
                f"The ranks are out of step in epoch {epoch}, so samples would be repeated and missed: rank "
                f"{self._group.rank} {ours}, and another {theirs}. {_LOOK_REMEDY}"
            )
        self._endings[f"{epoch}/{self._epoch_set}"] += 1
