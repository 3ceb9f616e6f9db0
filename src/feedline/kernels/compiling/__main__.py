"""A process that compiles lines of the catalogue into the disk cache. `background.launch` starts it."""

import contextlib
import gc
import os
import signal
import sys
import threading

import filelock

from feedline.core.threads import exit_with_parent


def main(parent_pid: str, slot_lock: str, *line_numbers: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a notebook lives on after Ctrl-C, and still needs kernels
    threading.Thread(target=exit_with_parent, args=(int(parent_pid),), daemon=True).start()
    gc.disable()
    with filelock.FileLock(slot_lock) if slot_lock else contextlib.nullcontext():
        succeeded = _compile([int(number) for number in line_numbers])
    os._exit(0 if succeeded else 1)  # tearing Numba down takes a while


def _compile(line_numbers: list[int]) -> bool:
    """Compile these lines, and return whether all of them are now in the cache."""
    # These load Numba, which a process that is still waiting for its slot should not.
    from feedline.kernels.compiling import catalogue, disk_cache
    from feedline.kernels.compiling.numba_internals import get_cache

    disk_cache.suppress_notice()
    lines = [catalogue.read_lines()[number] for number in line_numbers]
    for may_wait in False, True:  # first the kernels that no other process is compiling
        for kernel, signature in map(catalogue.parse_line, catalogue.find_uncompiled(lines)):
            if may_wait or not disk_cache.is_locked(get_cache(kernel).get_path(signature)):
                kernel.compile(signature)
    return not catalogue.find_uncompiled(lines)


if __name__ == "__main__":
    main(*sys.argv[1:])
