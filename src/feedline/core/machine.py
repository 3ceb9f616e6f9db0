"""This process's share of the machine."""

import contextlib
import math
import os
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")


def local_ranks() -> int:
    """How many ranks torchrun, Open MPI or Slurm has put on this machine."""
    for name in ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE"):
        if os.environ.get(name, "").isdecimal():
            return max(int(os.environ[name]), 1)
    return 1


def share_of_cpus() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(min(allowed, _cpu_quota() or allowed) // local_ranks(), 1)


def _cpu_quota() -> int | None:
    """A container's limit, from version 2 or 1 of Linux's control groups."""
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
            quota, period = map(int, " ".join((_CGROUPS / file).read_text() for file in files).split())
            return math.ceil(quota / period) if quota > 0 else None
    return None
