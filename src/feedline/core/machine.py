"""This process's share of the machine, within the limits of its launcher and of Linux's control groups."""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def local_ranks() -> int:
    """How many ranks torchrun, Open MPI or Slurm has put on this machine."""
    return _launched_ranks() or _slurm_tasks() or 1


def share_of_cpus() -> int:
    """A launcher may have bound each rank to its share already, so what is divided is the launcher's CPUs."""
    mine = shared = _cpus_allowed(0)
    if (ranks := local_ranks()) > 1:
        of_step = 0 if _launched_ranks() else _count("SLURM_CPUS_ON_NODE")
        shared = of_step or max(mine, _cpus_allowed(os.getppid()))
    return max(min(mine, min([shared, *_cpu_quotas()]) // ranks), 1)


def total_memory() -> int:
    """The bytes that this process and the other local ranks may hold together."""
    import psutil

    return min([psutil.virtual_memory().total, *(limit for limit, _ in _memory_limits())])


def free_memory() -> int:
    """The bytes of that which are left. The page cache counts as free."""
    import psutil

    return max(
        min([psutil.virtual_memory().available, *(limit - used for limit, used in _memory_limits())]), 0
    )


def _count(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0


def _launched_ranks() -> int:
    """These launchers come first, as they may themselves run as one task of Slurm's."""
    return _count("LOCAL_WORLD_SIZE") or _count("OMPI_COMM_WORLD_LOCAL_SIZE")


def _slurm_tasks() -> int:
    """srun lists its tasks node by node, and `2(x3),1` stands for 2, 2, 2, 1."""
    node = _count("SLURM_NODEID")
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")):
        if (node := node - int(nodes or 1)) < 0:
            return int(tasks)
    return _count("SLURM_NTASKS_PER_NODE")


def _cpus_allowed(pid: int) -> int:
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    try:
        return len(os.sched_getaffinity(pid))
    except OSError:  # the parent has gone
        return 0


def _groups(controller: str) -> Iterator[Path]:
    """This process's control groups, of version 2 or 1, and all above them: each one's limit holds."""
    paths = {"": "/", controller: "/"}
    with contextlib.suppress(OSError):
        for _, controllers, path in (line.split(":", 2) for line in _MEMBERSHIP.read_text().splitlines()):
            paths |= {name: path for name in controllers.split(",") if name in paths}
    for mount, path in paths.items():
        own = Path(path.lstrip("/"))
        yield from (_CGROUPS / mount / group for group in (own, *own.parents))


def _cpu_quotas() -> Iterator[int]:
    for group in _groups("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = map(int, " ".join((group / file).read_text() for file in files).split())
                if quota > 0:
                    yield math.ceil(quota / period)


def _memory_limits() -> Iterator[tuple[int, int]]:
    """Each limit, and how much of it is held by memory that cannot be dropped."""
    for group in _groups("memory"):
        for file in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                yield int((group / file).read_text()), _held(group)


def _held(group: Path) -> int:
    try:
        sizes = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
    except OSError:  # some sandboxes show only the limit
        return 0
    names = ("anon", "shmem") if "anon" in sizes else ("total_rss", "total_shmem")
    return sum(int(sizes.get(name, 0)) for name in names)
