"""Users' own datasets in torch's workers: their batches, the shared memory that carries those, and `explain()`."""

import gc
import os
import sys

import numpy as np
import psutil
import pytest
from PIL import Image
from support.dataloading import (
    TRAINING,
    DataLoader,
    assert_same,
    compare,
    data,
    epochs,
    ignore_workers_warnings,
    torch,
    tv_tensors,
    write_photos,
)

pytestmark = ignore_workers_warnings
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="other systems keep torch's shared memory")


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return sorted(write_photos(tmp_path_factory.mktemp("photos")).glob("*/[0-9]*.jpg"))


@pytest.fixture(autouse=True)
def _wait_for_kernels(monkeypatch):
    monkeypatch.setattr("feedline.interop.recording.recorder._has_kernels", True)


class Photos:
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        image = Image.open(self.paths[index]).convert("RGB")
        return TRAINING(image.rotate(5) if index == 1 else image), np.random.rand()


class Stream(Photos, data.IterableDataset):
    """It shuffles in a buffer, so its images outlive a fetch."""

    def __iter__(self):
        waiting = []
        for path in self.paths:
            waiting.append(Image.open(path).convert("RGB"))
            if len(waiting) > 3:
                yield TRAINING(waiting.pop(int(torch.randint(4, ()))))


@pytest.mark.parametrize(
    "options", [{"num_workers": 0}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]
)
@pytest.mark.parametrize("kind", [Photos, Stream])
def test_the_batches_are_torchs(paths, kind, options):
    loaders = [cls(kind(paths), 2, **options) for cls in (DataLoader, data.DataLoader)]
    assert_same(*(np.random.seed(0) or epochs(loader) for loader in loaders), 0)
    assert "recorded: " in loaders[0].explain()


def test_explain_names_the_call_that_forced_pixels(paths):
    list(loader := DataLoader(Photos(paths), 4, num_workers=2))
    heading, recorded, forced = loader.explain().splitlines()
    assert heading.startswith("Recorded, in torch's 2 worker processes: Photos is not one")
    assert f"JPEG files ({len(paths)})" in recorded
    assert forced == "  pixels forced by: Image.rotate (1)"


def test_one_switch_turns_recording_off(paths, monkeypatch):
    monkeypatch.setenv("FEEDLINE_RECORD", "0")
    list(loader := DataLoader(Photos(paths), 4, num_workers=1))
    assert loader.explain().startswith("Unchanged")
    monkeypatch.delenv("FEEDLINE_RECORD")
    assert "recorded:" not in loader.explain()


def test_the_seek_index_outlives_workers(tmp_path):
    Image.effect_noise((300, 300), 60).save(path := tmp_path / "a.jpg")
    index = (loader := DataLoader(Photos([path]), num_workers=1))._DataLoader__memory.engines.index.store()
    before = index.count()
    list(loader)
    assert index.count() == before + 1


class Blocks:
    def __len__(self):
        return 60

    def __getitem__(self, index):
        return torch.full((3, 80, 80), float(index))


def uneven(samples):
    stacked = torch.stack(samples)[:, :, : 40 + int(samples[0].max()) % 40].clone()
    return {
        "views": (stacked, stacked[0], torch.stack(samples, 1), torch.stack(samples, dim=0)),
        "others": [
            tv_tensors.Image(samples[0]),
            samples[0].to_sparse().to_dense(),
            torch.zeros(0),
            torch.ones(2),
        ],
        "turned": torch.stack([sample.permute(2, 0, 1) for sample in samples]),
    }


@pytest.mark.parametrize("collate", [None, list, uneven])
def test_batches_that_are_kept_stay_as_they_were(collate):
    compare(Blocks(), "Recorded", 0, batch_size=2, num_workers=2, collate_fn=collate, persistent_workers=True)


def test_a_view_keeps_its_batch_and_tensors_still_alias():
    rows = []
    for batch in DataLoader(Blocks(), 2, num_workers=1, collate_fn=uneven):
        whole, first, _, stacked = batch["views"]
        whole += 1
        assert first.max() == stacked[0].max() + 1
        rows.append(stacked[1, 0].numpy())
    assert [row.max() for row in rows] == [*range(1, 60, 2)]


def count_slots():
    gc.collect()
    return sum("feedline-batch" in each.path for each in psutil.Process().memory_maps(grouped=False))


@on_linux
def test_memory_is_used_again_and_given_back():
    before, loader = count_slots(), DataLoader(Blocks(), 1, num_workers=1, persistent_workers=True)
    next(iter(loader))  # the batches that this leaves are dropped unseen
    assert len({batch.data_ptr() for _ in range(3) for batch in loader}) <= 8
    descriptors, kept = psutil.Process().num_fds(), [*loader]
    assert (count_slots() - before >= len(kept), psutil.Process().num_fds()) == (True, descriptors)
    del kept
    sum(1 for _ in loader)
    assert count_slots() - before <= 8
    del loader
    assert count_slots() == before


@on_linux
def test_a_batch_that_a_fork_inherits_is_not_overwritten():
    batches, (reader, writer) = iter(DataLoader(Blocks(), 1, num_workers=1)), os.pipe()
    batch = next(batches)
    if not (child := os.fork()):
        os.read(reader, 1)
        os._exit(int(batch.numpy().max()))
    del batch
    sum(1 for _ in batches)
    os.write(writer, b".")
    os.close(reader), os.close(writer)
    assert os.waitpid(child, 0)[1] == 0


def refuse_memory(_):
    def refuse(name):
        raise OSError("no memory")

    os.memfd_create = refuse


def test_torchs_shared_memory_serves_when_ours_cannot_be_had():
    compare(Blocks(), "Recorded", 0, batch_size=20, num_workers=1, worker_init_fn=refuse_memory)


def test_slices_of_a_large_tensor_are_not_sent_whole_each_time():
    rows = next(
        iter(DataLoader(data.TensorDataset(torch.rand(100, 1000)), 2, num_workers=1, collate_fn=list))
    )
    assert rows[0][0].is_shared()


class Nesting(Blocks):
    def __getitem__(self, index):
        return sum(data.DataLoader(range(index + 1))) + sum(DataLoader(range(3)))


def test_a_dataset_may_run_a_loader_of_its_own():
    compare(Nesting(), "Recorded", 0, batch_size=30, num_workers=1)


def count_descriptors(sides):
    torch.vmap(lambda row: torch.stack([row, row]))(torch.stack([torch.zeros(sides[0], 20_000)]))
    return psutil.Process().num_fds()


@on_linux
def test_a_slot_that_was_never_sent_is_closed():
    sides = [16, *[1] * 30] * 4
    counts = [*DataLoader(sides, num_workers=1, collate_fn=count_descriptors)]
    assert counts[-1] == counts[30]


def test_set_epoch_reaches_the_dataset():
    class Stream(data.IterableDataset):
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            yield self.epoch

    (loader := DataLoader(Stream(), None)).set_epoch(4)
    assert [*loader] == [4]


def test_a_subclass_may_skip_init():
    class Wrapper(DataLoader):
        def __init__(self):
            pass

    assert not hasattr(Wrapper(), "worker_init_fn")
