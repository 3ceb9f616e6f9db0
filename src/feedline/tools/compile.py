"""Filling the cache of kernels ahead of any run."""

import platform
from pathlib import Path

from feedline.core.errors import suggest_name
from feedline.core.machine import count_usable_cpus
from feedline.kernels.compiling import background, catalogue
from feedline.kernels.compiling.disk_cache import CPU_LEVELS, find_folders, remove_damaged
from feedline.kernels.compiling.numba_internals import describe_target

_MAX_COMPILERS = 8  # the longest kernel takes as long as an eighth of all
_REMEDY = "Set NUMBA_CACHE_DIR to a folder that is writable and has room"


def compile_all(level: str | None) -> Path:
    """Compile every kernel for this processor, or for any of a `level`, and return the cache folder."""
    levels = [*CPU_LEVELS] if platform.machine().lower() in ("x86_64", "amd64") else ["generic"]
    if level is not None and level not in levels:
        raise ValueError(
            f"--cpu {level!r} is no level of {platform.machine()}. {suggest_name(level, levels)}"
        )
    if not (folder := find_folders().writable):
        raise OSError(f"No folder can keep the kernels. {_REMEDY}")
    remove_damaged(folder)
    # This processor is named too, or a generic level's kernels would pass for its own.
    name, features = (level, "") if level else describe_target()[1:]
    settings = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    work_lists = background.distribute_lines(catalogue.read_lines(), min(count_usable_cpus(), _MAX_COMPILERS))
    processes = [background.launch(work_list, settings=settings) for work_list in work_lists]
    if any(process.wait() for process in processes):
        raise OSError(f"Not all kernels could be compiled into {folder}. {_REMEDY}")
    return folder
