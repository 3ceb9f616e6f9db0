"""Kernels follow raw addresses, so random pipelines run with guard pages round their inputs and outputs."""

import functools
import random
import sys

import numpy as np
import pytest
from engine.test_fusion import FILES, assert_fusion_changes_nothing, epoch, random_steps
from support import noise
from support.guards import guarded, guarded_empty

import feedline as fl
from feedline import transforms as T
from feedline.batch import buffers
from feedline.batch.lazy import ImageViews

PIXEL_STEPS = [
    T.RandomRotation(40, "bilinear"),
    T.RandomAffine(20, (0.3, 0.3), interpolation="bicubic"),
    T.RandomPerspective(),
    T.ColorJitter(0.4, 0.4, 0.4, 0.2),
    T.GaussianBlur(3),
    T.RandAugment(),
]


@pytest.fixture(params=["after", "before"])
def guard_before(request, monkeypatch):
    """Every buffer that a kernel writes now touches a guard page."""
    empty = functools.partial(guarded_empty, guard_before=request.param == "before")
    for module in [each for name, each in sys.modules.items() if name.startswith("feedline.")]:
        if vars(module).get("aligned_empty") is buffers.aligned_empty and module is not buffers:
            monkeypatch.setattr(
                module, "aligned_empty", functools.partial(empty, alignment=buffers.ALIGNMENT)
            )
    monkeypatch.setattr(buffers.Buffers, "empty", lambda _, shape, dtype: empty(shape, dtype))
    return request.param == "before"


def contained(rng, steps):
    return rng.choice(
        [
            lambda: steps,
            lambda: [T.RandomOrder([T.Compose(steps)])],
            lambda: [T.RandomChoice([T.Compose(steps), T.Compose(steps)])],
        ]
    )()


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_random_pipelines_on_arrays(guard_before, channels):
    rng = random.Random(channels)
    for _ in range(20):
        shapes = [(rng.randint(1, 70), rng.randint(1, 70), channels) for _ in range(5)]
        images = rng.choice(
            [
                guarded(noise(5, *shapes[0]), guard_before=guard_before),
                [guarded(noise(*shape), guard_before=guard_before) for shape in shapes],
            ]
        )
        steps = random_steps(rng, channels)
        if channels in (1, 3) and min(min(shape[:2]) for shape in shapes) > 1:
            steps.insert(0, rng.choice(PIXEL_STEPS))
        dataset = fl.from_arrays({"image": images}, layout="HWC")
        assert_fusion_changes_nothing(dataset.map(contained(rng, steps)))


@pytest.mark.parametrize(("mode", "channels"), [("RGB", 3), ("L", 1)])
def test_random_pipelines_with_containers_round_decode(guard_before, mode, channels):
    rng = random.Random(mode)
    for _ in range(20):
        steps = [T.Decode(mode), *rng.sample(PIXEL_STEPS, rng.randrange(2)), *random_steps(rng, channels)]
        assert_fusion_changes_nothing(fl.from_arrays({"image": FILES}).map(contained(rng, steps)))


def test_a_channel_count_that_only_the_data_shows(guard_before):
    branches = [[T.Decode(), T.Resize((24, 24))], [T.Decode(), T.RandomHorizontalFlip()]]
    dataset = fl.from_arrays({"image": FILES}).map(T.RandomOrder([*map(T.Compose, branches)]))
    assert epoch(dataset)["image"].shape == (len(FILES), 24, 24, 3)
    assert_fusion_changes_nothing(dataset)


def test_views_refuse_a_kernel_that_expects_other_channels():
    views = ImageViews.from_images([np.zeros((4, 5, 1), np.uint8)])
    with pytest.raises(RuntimeError, match="wrong size"):
        views.get_checked_table(3)
