import itertools
import os
import shutil
import signal
import sys
import traceback

import numpy as np
import pytest
from PIL import Image
from support import assert_same, joined, noise, reference, run_python
from support.shards import tar_samples, write_images, write_tar
from support.stores import eventually, serving

import feedline as fl
from feedline import transforms as T

pytestmark = pytest.mark.filterwarnings(
    "ignore::ResourceWarning",
    "ignore::FutureWarning:ray",
    "ignore:os.fork:RuntimeWarning",  # JAX, if an earlier test loaded it, as Ray starts its processes
)
NUMBERS = fl.from_arrays({"x": np.arange(12)})


@pytest.fixture(scope="module")
def ray():
    """One real instance that talks to loopback alone."""
    with pytest.MonkeyPatch.context() as patch:
        assert "ray" not in sys.modules, "Ray reads its settings when imported"
        # Or it trades 127.0.0.1 for an outward address.
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        ray = reference("ray")
        # Even with no dashboard and no statistics, this process would ask for the cloud's metadata.
        patch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
        ray.init(
            address="local",
            num_cpus=2,
            num_gpus=0,
            resources={"TPU": 0},
            include_dashboard=False,
            object_store_memory=100 << 20,
            log_to_driver=False,
            _node_ip_address="127.0.0.1",
        )
        try:
            assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
            yield ray
        finally:
            ray.shutdown()


def on_ray(dataset, batch_size=2, **more):
    return fl.Loader(dataset, batch_size, workers=3, executor="ray", **more)


def test_shards_are_fetched_ahead_on_the_node_that_reads(ray, tmp_path, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path / "driver"))  # the node has another
    with serving(tmp_path / "served") as store:
        for number in range(2):
            write_images(store.folder / f"{number}.parquet", range(20 * number, 20 * number + 20))
        batches = iter(on_ray(fl.parquet(f"{store.url}/{{0..1}}.parquet"), 1))
        first = [next(batches), next(batches)]
        eventually(lambda: "1.parquet" in store.downloads)
        assert_same(joined([*first, *batches]), fl.parquet(store.folder).arrays())
    assert store.downloads == ["0.parquet", "1.parquet"]
    assert not any(tmp_path.glob("driver/shards-v1/*-*"))


def test_batches_come_in_order_with_the_same_bytes(ray):
    dataset = fl.from_arrays({"image": noise(23, 91, 83, 3), "name": [*map(str, range(23))]}).cache()
    dataset = dataset.map([T.RandomCrop(77), T.RandomHorizontalFlip(), T.ToTensor()])
    ours, inline = on_ray(dataset, 5, shuffle=True, seed=3), fl.Loader(dataset, 5, shuffle=True, seed=3)
    epochs = [list(ours), list(ours)]
    assert_same(epochs, [list(inline), list(inline)])
    assert all(batch["image"].flags.writeable and not batch["image"].ctypes.data % 64 for batch in epochs[0])
    assert "on Ray" in ours.explain()


def test_lanes_read_remote_shards_across_epochs(ray, tmp_path, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path / "cache"))
    for shard in range(6):
        write_tar(tmp_path / f"data/{shard}.tar", tar_samples(range(5 * shard, 5 * shard + 5)))
    order = {"sampler": fl.samplers.Lanes(4, 2), "seed": 3, "rank": 1, "world_size": 2}
    inline = fl.Loader(fl.open(tmp_path / "data").map(T.Blend()), 4, workers=0, **order)
    with serving(tmp_path / "data") as store:
        ours = on_ray(fl.open(f"{store.url}/{{0..5}}.tar").map(T.Blend()), 4, **order)
        assert_same(list(itertools.islice(ours.forever(), 8)), [*inline, *inline])


def test_an_error_keeps_its_type_and_traceback(ray):
    with pytest.raises(ZeroDivisionError) as caught:
        list(on_ray(NUMBERS.map(lambda x: 1 // int(x - 7))))
    assert "on sample 7" in caught.value.__notes__[0]
    assert "1 // int(x - 7)" in "".join(traceback.format_exception(caught.value))


def test_every_node_must_be_able_to_read_the_files(ray, tmp_path):
    (folder := tmp_path / "photos/cat").mkdir(parents=True)
    for number in range(3):
        Image.fromarray(noise(5, 7, 3)).save(folder / f"{number}.png")
    dataset = fl.image_folder(folder.parent, classes=["cat"], decode=False)
    (folder / "0.png").unlink()
    with pytest.warns(UserWarning, match="0.png"):
        assert len(joined(on_ray(dataset, on_error="skip"))["image"]) == 2
    shutil.rmtree(folder)
    with pytest.raises(FileNotFoundError, match=r"Ray node .*0\.png.*nothing else in.*shared file system"):
        on_ray(dataset)


def killing_once(mark):
    def step(x):
        if x == 10 and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
        return x

    return step


def test_a_killed_worker_loses_nothing(ray, tmp_path):
    assert_same(joined(on_ray(NUMBERS.map(killing_once(tmp_path / "killed")))), NUMBERS.arrays())
    assert (tmp_path / "killed").exists()


def test_a_shard_whose_worker_is_killed_is_written_again(ray, tmp_path):
    dataset = NUMBERS.map(killing_once(tmp_path / "killed"))  # past the rows that this process measures
    paths = fl.write_mindrecord(dataset, tmp_path / "numbers.mindrecord", shards=3, executor="ray")
    assert_same(fl.mindrecord(paths).arrays(), NUMBERS.arrays())
    assert (tmp_path / "killed").exists()


def test_the_convert_command_finds_the_running_ray(ray, tmp_path):
    (folder := tmp_path / "photos/cat").mkdir(parents=True)
    for number in range(5):
        Image.fromarray(noise(5, 7, 3, seed=number)).save(folder / f"{number}.png")
    command = (
        "import feedline.tools.cli, ray\ntry: feedline.tools.cli.main()\nfinally: assert ray.is_initialized()"
    )
    arguments = "convert", folder.parent, tmp_path / "out/photos.mindrecord", "--shards=2", "--executor=ray"
    run_python(command, *arguments, env={"RAY_ADDRESS": ray.get_runtime_context().gcs_address})
    written = fl.mindrecord(tmp_path / "out/photos.mindrecord0").arrays()
    assert written["image"] == [path.read_bytes() for path in sorted(folder.iterdir())]


def test_no_cluster_is_started_unasked(ray, monkeypatch):
    def init(address):
        assert address == "auto"
        raise ConnectionError

    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "init", init)
    with pytest.raises(ConnectionError, match=r"ray\.init\(\)"):
        on_ray(NUMBERS)


TWO_NODES = """
import os, sys, ray, feedline as fl
from ray._private.node import Node
from ray.cluster_utils import Cluster

Node.start_api_server = lambda *_, **__: None
cluster = Cluster()
try:
    for name in "ab":
        os.environ["FEEDLINE_CACHE"] = name  # which the node's workers inherit
        cluster.add_node(
            num_cpus=1, resources={"TPU": 0}, object_store_memory=80 << 20, include_dashboard=False,
            node_ip_address="127.0.0.1",
        )
    os.environ["FEEDLINE_CACHE"] = "driver"
    ray.init(address=cluster.address, log_to_driver=False, _node_ip_address="127.0.0.1")
    loader = fl.Loader(fl.parquet(sys.argv[1]).keep("label"), 2, workers=2, executor="ray")
    print(sum(len(batch["label"]) for batch in loader))
finally:
    ray.shutdown()
    cluster.shutdown()
"""


def test_each_of_two_nodes_fetches_only_its_own_shards(ray, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with serving(tmp_path / "served") as store:
        for number in range(8):
            write_images(store.folder / f"{number}.parquet", range(6 * number, 6 * number + 6))
        assert run_python(TWO_NODES, f"{store.url}/{{0..7}}.parquet").stdout.split()[-1] == "48"
    # Each node also reads the first row, to show that it can.
    assert sorted(store.downloads) == [f"{number}.parquet" for number in [0, *range(8)]]
    assert sorted(len([*tmp_path.glob(f"{node}/shards-v1/*-*")]) for node in "ab") == [4, 5]
