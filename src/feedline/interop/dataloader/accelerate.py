"""Staying in charge under Accelerate, whose `prepare` drops a loader and builds one of torch's from its parts."""

import functools
import sys
from typing import Any

MODULE = "accelerate.data_loader"

_expected: list[tuple[Any, Any]] = []


def expect_copy(loader: Any, cls: type) -> None:
    """Note that Accelerate is about to copy a loader, so that the copy is made one of `cls`."""
    _patch_adapter()
    _expected[:] = [(loader, cls)]


@functools.cache
def _patch_adapter() -> None:
    adapter = getattr(sys.modules[MODULE], "DataLoaderAdapter", None)
    if adapter is None:  # before Accelerate 0.34
        return
    build, set_epoch = adapter.__init__, sys.modules[MODULE].DataLoaderShard.set_epoch

    @functools.wraps(build)
    def build_ours(self: Any, *arguments: Any, **keywords: Any) -> None:
        build(self, *arguments, **keywords)
        if not _expected:
            return
        (original, cls), base = _expected.pop(), self.base_dataloader
        if (
            base.dataset is not original.dataset
            and getattr(base.dataset, "dataset", None) is not original.dataset
        ):
            return
        if self.use_stateful_dataloader and not original.state_dict():  # torchdata can resume more kinds
            return
        self.base_dataloader = ours = object.__new__(cls)
        vars(ours).update(vars(base), fuse=original.fuse)
        self.dl_state_dict = ours.state_dict()

    @functools.wraps(set_epoch)
    def set_our_epoch(self: Any, epoch: int) -> None:
        set_epoch(self, epoch)
        if hasattr(self.base_dataloader, "_announce_epoch"):
            self.base_dataloader._announce_epoch(epoch)

    adapter.__init__, sys.modules[MODULE].DataLoaderShard.set_epoch = build_ours, set_our_epoch
