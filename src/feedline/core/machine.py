"""This process's share of the machine, within the limits of its launcher and of Linux's control groups."""

import contextlib
import math
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def count_local_ranks() -> int:
    """Count the ranks that torchrun, Open MPI or Slurm has put on this machine."""
    return _count_launched_ranks() or _count_slurm_tasks() or 1


def identify_launch() -> str | None:
    """Return text that all ranks of one run on this machine have in common, or None if no launcher started this one."""
    names = "MASTER_ADDR", "MASTER_PORT", "SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE"
    values = [os.environ.get(name, "") for name in names]
    return (
        " ".join([platform.node(), *values])
        if "MASTER_PORT" in os.environ or count_local_ranks() > 1
        else None
    )


def count_usable_cpus() -> int:
    """Count the CPUs that this process should use, which is its share among the local ranks.

    A launcher may have bound each rank to its share already, so it is the launcher's CPUs that are divided.
    """
    allowed = shared = _count_allowed_cpus(0)
    if (ranks := count_local_ranks()) > 1:
        slurm_cpus = 0 if _count_launched_ranks() else _read_int_variable("SLURM_CPUS_ON_NODE")
        shared = slurm_cpus or max(allowed, _count_allowed_cpus(os.getppid()))
    return max(min(allowed, min([shared, *_read_cpu_quotas()]) // ranks), 1)


def total_memory() -> int:
    """Return the bytes of memory that this process and the other local ranks may use together."""
    import psutil

    return min([psutil.virtual_memory().total, *(limit for limit, _ in _read_memory_limits())])


def free_memory() -> int:
    """Return how many bytes of `total_memory` are left. The page cache counts as free."""
    import psutil

    left = [limit - used for limit, used in _read_memory_limits()]
    return max(min([psutil.virtual_memory().available, *left]), 0)


def _read_int_variable(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0


def _count_launched_ranks() -> int:
    """Count torchrun's or Open MPI's local ranks. They outrank Slurm, as they may run as one task of Slurm's."""
    return _read_int_variable("LOCAL_WORLD_SIZE") or _read_int_variable("OMPI_COMM_WORLD_LOCAL_SIZE")


def _count_slurm_tasks() -> int:
    """Count Slurm's tasks on this node. srun lists them node by node, and `2(x3),1` stands for 2, 2, 2, 1."""
    node = _read_int_variable("SLURM_NODEID")
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")):
        if (node := node - int(nodes or 1)) < 0:
            return int(tasks)
    return _read_int_variable("SLURM_NTASKS_PER_NODE")


def _count_allowed_cpus(pid: int) -> int:
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    try:
        return len(os.sched_getaffinity(pid))
    except OSError:  # the parent has gone
        return 0


def _list_cgroups(controller: str) -> Iterator[Path]:
    """Yield this process's control groups, of version 2 or 1, and all above them, since each one's limit holds."""
    paths = {"": "/", controller: "/"}
    with contextlib.suppress(OSError):
        for _, controllers, path in (line.split(":", 2) for line in _MEMBERSHIP.read_text().splitlines()):
            paths |= {name: path for name in controllers.split(",") if name in paths}
    for mount, path in paths.items():
        innermost = Path(path.lstrip("/"))
        yield from (_CGROUPS / mount / group for group in (innermost, *innermost.parents))


def _read_cpu_quotas() -> Iterator[int]:
    for group in _list_cgroups("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = map(int, " ".join((group / file).read_text() for file in files).split())
                if quota > 0:
                    yield math.ceil(quota / period)


def _read_memory_limits() -> Iterator[tuple[int, int]]:
    """Yield each memory limit in bytes, and how much of it is taken by memory that cannot be dropped."""
    for group in _list_cgroups("memory"):
        for file in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                yield int((group / file).read_text()), _read_used_memory(group)


def _read_used_memory(group: Path) -> int:
    try:
        sizes = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
    except OSError:  # some sandboxes show only the limit
        return 0
    names = ("anon", "shmem") if "anon" in sizes else ("total_rss", "total_shmem")
    return sum(int(sizes.get(name, 0)) for name in names)
