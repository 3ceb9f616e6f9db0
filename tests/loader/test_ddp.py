"""Real DistributedDataParallel over gloo: killed on two ranks, and resumed on three."""

import json
import pickle
import signal
import sys

import pytest
from support import ROOT, assert_same, joined, reference, run_python
from support.loading import LOOPBACK, augmented

import feedline as fl

JOB = """
    import multiprocessing, os, pathlib, pickle, signal, sys, json
    folder = pathlib.Path(sys.argv[1])
    sys.path.insert(0, sys.argv[2])
    import torch, torch._dynamo, torch.distributed as dist  # once, for all the ranks
    import feedline as fl
    from support.loading import as_numpy, augmented, numbers

    def rank_main(rank, world_size, dies_after):
        train = fl.Loader(augmented(103), 4, shuffle=True, seed=1, output="torch")  # before there is a group
        dist.init_process_group("gloo", f"file://{folder}/group{world_size}", rank=rank, world_size=world_size)
        layers = torch.nn.Flatten(), torch.nn.Linear(144, 103), torch.nn.BatchNorm1d(103)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
        if (state := folder / "state.json").exists():
            train.load_state_dict(json.loads(state.read_text()))
        seen = []
        for batch in train:
            torch.nn.functional.cross_entropy(model(batch["image"]), batch["label"]).backward()
            seen.append(as_numpy(batch))
            (folder / f"seen-{world_size}-{rank}").write_bytes(pickle.dumps(seen))
            if len(seen) == dies_after:
                if rank == 0:
                    state.write_text(json.dumps(train.state_dict()))
                dist.monitored_barrier()
                os.kill(os.getpid(), signal.SIGKILL)
        totals = torch.zeros(2, dtype=torch.int64)
        for (labels,) in fl.Loader(numbers(50), 4, output="torch", as_tuple="label"):
            dist.all_reduce(step := torch.stack([labels.sum(), torch.tensor(len(labels))]))
            totals += step
        if rank == 0:
            alone = sum(len(batch["label"]) for batch in fl.Loader(numbers(50), 4, world_size=1))
            print(json.dumps([*totals.tolist(), alone]), flush=True)
        dist.barrier()
        dist.destroy_process_group()

    fl.Loader(augmented(4), 4, shuffle=True).peek()
    for world_size, dies_after in [(2, 5), (3, None)]:
        fork = multiprocessing.get_context("fork").Process
        ranks = [fork(target=rank_main, args=(rank, world_size, dies_after)) for rank in range(world_size)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(100)
            rank.kill()
        print(json.dumps([rank.exitcode for rank in ranks]), flush=True)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it forks, and names Linux's loopback interface")
def test_a_job_killed_on_two_ranks_goes_on_with_exactly_the_remaining_samples_on_three(tmp_path):
    reference("torch")
    done = run_python(JOB, tmp_path, ROOT / "tests", env=LOOPBACK, timeout=280)
    killed, *rest = map(json.loads, done.stdout.splitlines())
    assert -signal.SIGKILL in killed, done.stderr  # the other rank may notice that first
    assert rest == [[sum(range(50)), 50, 50], [0, 0, 0]], done.stderr

    def steps(world_size):
        ranks = [
            pickle.loads((tmp_path / f"seen-{world_size}-{rank}").read_bytes()) for rank in range(world_size)
        ]
        return [batch for step in zip(*ranks, strict=True) for batch in step]

    assert len(steps(2)) == 10
    assert_same(joined(steps(2) + steps(3)), joined(fl.Loader(augmented(103), 7, shuffle=True, seed=1)))
