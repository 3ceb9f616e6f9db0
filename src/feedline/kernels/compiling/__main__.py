"""A process that compiles lines of the catalogue, given by their numbers. See `background.launch`."""

import contextlib
import gc
import os
import signal
import sys
import threading

import filelock

from feedline.core.threads import exit_with_parent


def _compile(lines: list[str]) -> bool:
    from feedline.kernels.compiling import catalogue, disk_cache
    from feedline.kernels.compiling.numba_internals import cache_of

    disk_cache.keep_quiet()
    for waits in False, True:  # first those that no other process is at
        for kernel, signature in map(catalogue.parsed, catalogue.missing(lines)):
            if waits or not disk_cache.is_taken(cache_of(kernel).path_of(signature)):
                kernel.compile(signature)
    return not catalogue.missing(lines)


def main(parent: str, seat: str, *numbers: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a notebook lives on after Ctrl-C, and still needs these
    threading.Thread(target=exit_with_parent, args=(int(parent),), daemon=True).start()
    gc.disable()
    with filelock.FileLock(seat) if seat else contextlib.nullcontext():
        from feedline.kernels.compiling import catalogue

        is_done = _compile([catalogue.lines()[int(number)] for number in numbers])
    os._exit(not is_done)  # tearing Numba down takes a while


if __name__ == "__main__":
    main(*sys.argv[1:])
