"""Calls and rows that repeat on images of one size, whose draws are made ahead."""

import multiprocessing
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from ops.catalogue import all_cases
from PIL import Image
from support import assert_same, noise, reference

import feedline as fl
from feedline import transforms as T
from feedline.engine import draw_ahead, repeated_calls
from feedline.io import seek_index
from feedline.kernels.compiling import background

IMAGES = noise(40, 18, 22, 3)
STEPS = [T.RandomCrop(16, 4), T.RandomHorizontalFlip(), T.ColorJitter(0.4), T.ToTensor(), T.RandomErasing()]


@pytest.fixture(autouse=True)
def planned(monkeypatch):
    """The number of rows in each plan that was made."""
    counts, plan = [], draw_ahead.DrawnAhead._plan
    monkeypatch.setattr(background, "are_scheduled_ready", lambda: True)
    monkeypatch.setattr(
        draw_ahead.DrawnAhead, "_plan", lambda self, rows: counts.append(rows) or plan(self, rows)
    )
    return counts


def test_rows_have_the_bytes_of_the_unfused_steps_with_the_same_draws(monkeypatch, planned):
    monkeypatch.setattr(draw_ahead, "make_seed", lambda: 5)
    compared = 0
    for case in all_cases():
        if isinstance(case.inputs, np.ndarray) and not isinstance(case.op(case.inputs[0], seed=0), tuple):
            images = np.resize(case.inputs, (4, *case.inputs.shape[1:]))
            dataset = fl.from_arrays({"image": images}, layout=case.layout).map(case.op)
            planned.clear()
            rows = [dataset[row]["image"] for row in range(4)]
            if planned:
                batch = fl.Loader(dataset, 4, seed=5, workers=0, fuse=False).peek()
                assert np.stack(rows).tobytes() == batch["image"].tobytes(), case.op
                compared += 1
    assert compared > 100


def test_rows_are_fresh_and_stay_as_they_were(planned):
    dataset = fl.from_arrays({"image": IMAGES, "label": np.arange(40)}).map(STEPS)
    rows = [dataset[7] for _ in range(600)]
    assert planned[:3] == [4, 8, 16]
    assert len({row["image"].tobytes() for row in rows}) > 590
    assert {int(row["label"]) for row in rows} == {7}


@pytest.mark.parametrize(
    "step", [T.RandomHorizontalFlip(0), T.RandomInvert(0), T.RandomGrayscale(0)], ids=repr
)
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_rows_share_no_memory(planned, step, dtype):
    images = (IMAGES if dtype == "uint8" else IMAGES / 255).astype(dtype)
    dataset = fl.from_arrays({"image": images}).map(step)
    rows = [dataset[row]["image"] for row in range(len(images))]
    assert planned
    assert np.array_equal(rows, images)
    assert not any(np.shares_memory(row, images) for row in rows)


def as_tensor(image):
    return reference("torch").from_numpy(image).permute(2, 0, 1)


def as_tv_image(image):
    return reference("torchvision.tv_tensors").Image(as_tensor(image))


@pytest.mark.parametrize("wrap", [np.asarray, Image.fromarray, as_tensor, as_tv_image])
@pytest.mark.parametrize(
    "last",
    [T.Identity(), T.ToTensor(), T.ToImage(), T.ToDtype("float32", scale=True), T.ToPIL(), T.Grayscale()],
)
def test_a_repeated_call_gives_what_a_first_one_does(wrap, last):
    steps = T.Compose([T.CenterCrop((9, 12)), T.RandomHorizontalFlip(1), T.RandomInvert(1), last])
    for image in map(wrap, IMAGES):
        result, expected = steps(image), steps(image, seed=0)
        assert type(result) is type(expected)
        assert_same(np.asarray(result), np.asarray(expected))


def test_a_call_keeps_its_odds_and_notices_another_size(planned):
    flip = T.RandomHorizontalFlip(0.3)
    assert 0.26 < np.mean([not np.array_equal(flip(IMAGES[0]), IMAGES[0]) for _ in range(4000)]) < 0.34
    assert planned
    assert flip(IMAGES[0, :5]).shape == (5, 22, 3)


def test_a_bad_sample_is_still_named():
    jitter, image = T.ColorJitter(0.4), IMAGES[0] / np.float32(255)
    for _ in range(20):
        jitter(image)
    with pytest.raises(fl.DataError, match="ColorJitter.*the input.*from 0 to 1"):
        jitter(image * 9)


def test_threads_do_not_mix_their_samples():
    crop = T.Compose([T.CenterCrop((16, 20)), T.RandomInvert(1)])
    with ThreadPoolExecutor(4) as pool:
        results = [*pool.map(crop, [*IMAGES] * 50)]
    assert_same(np.stack(results), np.tile(255 - IMAGES[:, 1:17, 1:21], (50, 1, 1, 1)))


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="there is no fork")
@pytest.mark.filterwarnings(
    "ignore:os.fork:RuntimeWarning", "ignore::DeprecationWarning"
)  # of JAX, and of threads
def test_a_fork_does_not_repeat_its_parents_draws():
    steps, context = T.Compose(STEPS), multiprocessing.get_context("fork")
    for _ in range(repeated_calls._CALLS_BEFORE_PLANNING + 70):
        steps(IMAGES[0])
    queue = context.SimpleQueue()
    child = context.Process(target=lambda: queue.put(steps(IMAGES[0]).tobytes()))
    child.start()
    assert queue.get() != steps(IMAGES[0]).tobytes()
    child.join()


@pytest.mark.parametrize("steps", [[], [T.Identity()], [T.CenterCrop((18, 22))]])
def test_a_row_shares_no_memory_with_the_stored_arrays(steps):
    columns = {"image": IMAGES.copy(), "vector": np.arange(80).reshape(40, 2), "label": np.arange(40)}
    dataset = fl.from_arrays(columns).select([5, 3, 9])
    row = (dataset.map(steps) if steps else dataset)[-2]
    assert_same(row, {name: values[3] for name, values in columns.items()})
    assert not any(np.shares_memory(row[name], values) for name, values in columns.items())


def test_rows_that_train_share_a_seek_index_but_a_worker_makes_none(tmp_path, monkeypatch):
    (tmp_path / "a").mkdir()
    Image.fromarray(noise(90, 120, 3)).save(tmp_path / "a/1.jpg", quality=95)
    monkeypatch.setattr(background, "is_compiling", lambda prefix: False)
    monkeypatch.setattr(seek_index, "_shared", weakref.WeakSet())
    index, files = seek_index.get_shared_index(), fl.image_folder(tmp_path)
    files.map(T.CenterCrop(20))[0]
    with monkeypatch.context() as in_worker:
        in_worker.setattr(multiprocessing, "parent_process", object)
        files.map(T.RandomCrop(20))[0]
    assert index.store().count() == 0
    files.map(T.RandomCrop(20))[0]
    assert index.store().count() == 1
