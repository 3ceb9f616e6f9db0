"""Two real ranks of torch or JAX, which compare what they do through their group's store."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import reference, run_python
from support.loading import LOOPBACK

SCRIPT = """
    import itertools, json, sys, numpy as np, feedline as fl
    library, address, rank = sys.argv[1], sys.argv[2], int(sys.argv[3])
    if library == "torch":
        import torch.distributed as dist
        dist.init_process_group("gloo", f"tcp://{address}", rank=rank, world_size=2)
        barrier = lambda name: dist.barrier()
    else:
        import jax
        from jax._src.distributed import global_state
        jax.config.update("jax_cpu_collectives_implementation", None)
        jax.distributed.initialize(
            address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
        )
        jax.devices()
        barrier = lambda name: global_state.client.wait_at_barrier(name, 100_000)
    ROWS = fl.from_arrays({"row": np.arange(160)})

    def load(dataset=ROWS, batch_size=4, seed=0, shuffle=True):
        return fl.Loader(dataset, batch_size, shuffle=shuffle, seed=seed, workers=0)

    def take(loader, steps=None):
        return [int(row) for batch in itertools.islice(loader, steps) for row in batch["row"]]

    def looks(steps, ranks=(0,), sets_epoch=False):
        loader = load()
        if rank in ranks:
            take(loader, steps)
        if sets_epoch:
            loader.set_epoch(0)
        return take(loader)

    def starts_later():
        loader = load()
        if rank == 0:
            take(loader)
        barrier("later")
        loader.set_epoch(5)
        return take(loader)

    def resumes(ranks):
        loader = load()
        if rank in ranks:
            loader.load_state_dict(loader.state_dict() | {"epoch": 3})
        return take(loader)

    def evaluates_alone():
        if rank == 0:
            take(load(seed=5), 1)
            assert len(take(fl.Loader(ROWS, 4, world_size=1))) == 160
        return take(load())

    CASES = {
        "alike": lambda: take(load()),
        "seeds in a fixed order": lambda: take(load(seed=rank, shuffle=False)),
        "all look": lambda: looks(3, ranks=(0, 1)),
        "one looks and sets the epoch": lambda: looks(3, sets_epoch=True),
        "one makes a pass before all set the epoch": starts_later,
        "all resume": lambda: resumes((0, 1)),
        "one evaluates": evaluates_alone,
        "seeds": lambda: take(load(seed=42 + rank)),
        "splits": lambda: take(load(ROWS.split([0.5, 0.5], seed=rank)[0])),
        "batch sizes": lambda: take(load(batch_size=4 + rank)),
        "one looks": lambda: looks(1),
        "one looks long": lambda: looks(17),
        "one resumes": lambda: resumes((0,)),
    }
    outcomes = {}
    for number, (name, case) in enumerate(CASES.items()):
        try:
            outcomes[name] = case()
        except ValueError as error:
            outcomes[name] = str(error)
        barrier(str(number))
    print(json.dumps(outcomes))
"""
CAUSES = {
    "seeds": "same seed",
    "splits": "split the dataset alike",
    "batch sizes": "same batch_size",
    "one looks": "peek()",
    "one looks long": "set_epoch",
    "one resumes": "on every rank",
}


@pytest.mark.parametrize("library", ["torch", "jax"])
def test_ranks_see_every_row_once_or_one_of_them_says_why_not(library):
    reference(library)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    env = LOOPBACK | {"no_proxy": "127.0.0.1"}
    with ThreadPoolExecutor(2) as threads:
        done = threads.map(lambda rank: run_python(SCRIPT, library, address, rank, env=env), range(2))
        first, second = (json.loads(each.stdout.splitlines()[-1]) for each in done)
    for name in first:
        errors = [outcome for outcome in (first[name], second[name]) if isinstance(outcome, str)]
        if name in CAUSES:
            assert {CAUSES[name] in error for error in errors} == {True}, (name, errors)
        else:
            assert not errors, name
            assert sorted(first[name] + second[name]) == list(range(160)), name
