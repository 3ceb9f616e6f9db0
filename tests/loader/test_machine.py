"""The default workers and cache sizes, on a made-up node of 96 CPUs and 1 TiB."""

import os

import psutil
import pytest
from support.loading import numbers

import feedline as fl
from feedline.core import machine
from feedline.sources.shards.parquet import RowGroups

MIB = 1 << 20
STEP = {"SLURM_STEP_TASKS_PER_NODE": 8, "SLURM_CPUS_ON_NODE": 96}


@pytest.fixture
def node(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("SLURM_", "OMPI_", "LOCAL_WORLD_SIZE"))]:
        monkeypatch.delenv(name)
    memory = psutil.virtual_memory()._replace(total=1 << 40, available=1 << 39)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")

    def set_up(variables=(), files=(), mine=96, parents=96):
        monkeypatch.setattr(
            os, "sched_getaffinity", lambda pid: range(parents if pid else mine), raising=False
        )
        for name, value in dict(variables).items():
            monkeypatch.setenv(name, str(value))
        for name, content in dict(files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return set_up


@pytest.mark.parametrize(
    ("variables", "mine", "parents", "workers"),
    [
        pytest.param({}, 16, 96, 16, id="taskset"),
        pytest.param({"LOCAL_WORLD_SIZE": 8}, 96, 96, 12, id="torchrun"),
        pytest.param({"LOCAL_WORLD_SIZE": 4}, 16, 16, 4, id="taskset torchrun"),
        pytest.param({"LOCAL_WORLD_SIZE": 8}, 48, 96, 12, id="torchrun binds to a socket"),
        pytest.param({"OMPI_COMM_WORLD_LOCAL_SIZE": 8}, 12, 96, 12, id="mpirun binds"),
        pytest.param(STEP | {"SLURM_NTASKS_PER_NODE": 8}, 12, 96, 12, id="srun binds"),
        pytest.param(STEP, 12, 12, 12, id="srun binds a shell script"),
        pytest.param(STEP | {"SLURM_CPUS_ON_NODE": 32}, 96, 96, 4, id="srun does not bind"),
        pytest.param(
            STEP | {"SLURM_STEP_TASKS_PER_NODE": 1, "SLURM_NTASKS_PER_NODE": 8}, 96, 96, 96, id="-n1"
        ),
        pytest.param(STEP | {"SLURM_STEP_TASKS_PER_NODE": 2, "LOCAL_WORLD_SIZE": 4}, 48, 48, 12, id="both"),
        pytest.param({"LOCAL_WORLD_SIZE": 8}, 2, 2, 1, id="more ranks than CPUs"),
    ],
)
def test_the_cpus_are_divided_once(node, variables, mine, parents, workers):
    node(variables, mine=mine, parents=parents)
    assert f"on {workers} thread" in fl.Loader(numbers(4), 2).explain()


def test_slurms_tasks_are_those_of_this_node(node):
    for number, tasks in enumerate([4, 12, 12, 12, 3]):
        node({"SLURM_STEP_TASKS_PER_NODE": "4,12(x3),3", "SLURM_NODEID": number})
        assert machine.count_local_ranks() == tasks


@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "550000 100000"},
        {"membership": "0::/job/step", "job/cpu.max": "600000 100000", "job/step/cpu.max": "max 100000"},
        {
            "membership": "3:cpuset:/other\n2:cpu,cpuacct:/job\n0::/",
            "cpu/cpu.cfs_quota_us": -1,
            "cpu/cpu.cfs_period_us": 100_000,
            "cpu/job/cpu.cfs_quota_us": 300_000,
            "cpu/job/cpu.cfs_period_us": 50_000,
        },
    ],
)
def test_ranks_share_a_quota_of_six_cpus(node, files):
    node({"LOCAL_WORLD_SIZE": 2}, files)
    assert machine.count_usable_cpus() == 3


V1_STAT = f"rss 0\nshmem 0\ntotal_cache {30 * MIB}\ntotal_rss {12 * MIB}\ntotal_shmem {4 * MIB}"
V2_STAT = f"anon {12 * MIB}\nfile {30 * MIB}\nshmem {4 * MIB}"


@pytest.mark.parametrize(
    "files",
    [
        {"membership": "0::/", "memory.max": 64 * MIB, "memory.stat": V2_STAT},
        {"membership": "0::/a", "a/memory.max": "max", "a/memory.high": 64 * MIB, "a/memory.stat": V2_STAT},
        {
            "membership": "0::/job/step/task",
            "job/memory.max": 64 * MIB,
            "job/memory.stat": V2_STAT,
            "job/step/memory.max": 128 * MIB,
            "job/step/task/memory.max": "max",
            "other/memory.max": MIB,
        },
        {
            "membership": "4:memory:/job/step\n0::/",
            "memory/memory.limit_in_bytes": 2**63 - 4096,
            "memory/job/memory.limit_in_bytes": 64 * MIB,
            "memory/job/memory.stat": V1_STAT,
        },
        {
            "membership": "4:memory:/docker/mounted-as-the-root",
            "memory/memory.limit_in_bytes": 64 * MIB,
            "memory/memory.stat": V1_STAT,
        },
    ],
)
def test_caches_keep_within_the_least_limit_on_the_way_up(node, files):
    node({"SLURM_STEP_TASKS_PER_NODE": "8(x2)"}, files)
    assert "at most 3.0 MiB" in fl.Loader(numbers(4).cache(), 2).explain()  # half of 48, among 8
    assert RowGroups().limit == 2 * MIB  # a quarter of 64, among 8


def test_without_control_groups_the_machine_is_the_limit(node):
    assert (machine.total_memory(), machine.free_memory()) == (1 << 40, 1 << 39)
