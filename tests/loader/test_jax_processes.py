"""Two real JAX processes, on loopback."""

import socket
from concurrent.futures import ThreadPoolExecutor

from support import reference, run_python

SCRIPT = """
    import functools, sys, jax, numpy as np, pytest, feedline as fl
    from jax.sharding import Mesh, NamedSharding, PartitionSpec
    from jaxlib import _jax

    address, rank = sys.argv[1], int(sys.argv[2])
    # JAX has no setting for gloo's address, which is otherwise the host name's.
    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    mesh = Mesh(jax.devices(), "data")
    split, replicated = NamedSharding(mesh, PartitionSpec("data")), NamedSharding(mesh, PartitionSpec())
    rows = fl.from_arrays({"pair": np.arange(22).reshape(11, 2)})

    def loader(device, batch_size=4, **arguments):
        arguments = {"last": "pad", "rank": rank, "world_size": 2} | arguments
        return fl.Loader(rows, batch_size, shuffle=True, seed=0, output="jax", device=device, **arguments)

    for each in (loader(split), loader(split, 8, rank=0, world_size=1)):
        for batch, whole in zip(each, loader(None, 8, rank=0, world_size=1), strict=True):
            for name, array in batch.items():
                assert (array.shape, array.sharding) == (whole[name].shape, split)
                assert len(array.addressable_shards) == 2
                for shard in array.addressable_shards:
                    np.testing.assert_array_equal(shard.data, whole[name][shard.index])
    with pytest.raises(ValueError, match="split the first axis among 2 ranks"):
        loader(replicated).peek()
    for uneven in ({"last": "keep"}, {"last": "drop", "on_error": "skip"}):
        with pytest.raises(ValueError, match="as many rows from each rank"):
            loader(split, **uneven).peek()
    print("checked")
"""


def test_the_ranks_batches_make_one_global_array():
    reference("jax")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    env = {"JAX_NUM_CPU_DEVICES": "2", "JAX_CPU_COLLECTIVES_IMPLEMENTATION": "gloo", "no_proxy": "127.0.0.1"}
    with ThreadPoolExecutor(2) as threads:
        for done in threads.map(lambda rank: run_python(SCRIPT, address, rank, env=env), range(2)):
            assert "checked" in done.stdout
