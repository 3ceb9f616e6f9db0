import itertools
from collections import Counter

import numpy as np
import pytest
from support import assert_same, joined, noise

import feedline as fl
from feedline import transforms as T

CONTAINERS = [T.Compose, T.RandomApply, T.RandomChoice, T.RandomOrder]
IMAGES = noise(23, 9, 11, 3)


def epoch(steps, rows=IMAGES, batch_size=8, **options):
    dataset = fl.from_arrays({"image": rows}).map(steps)
    return joined(fl.Loader(dataset, batch_size, **{"seed": 1, "workers": 0} | options))["image"]


def digit(number):
    """Writes a digit at the end of a number, so that the result tells which steps ran, and in what order."""
    return T.Rescale(10, number)


def shares(op, count=6000):
    results = epoch(op, np.zeros(count, np.float32), 1000)
    return {int(path): times / count for path, times in Counter(results.tolist()).items()}


def upside_down(image):
    return np.asarray(image)[::-1]


@pytest.mark.parametrize("container", CONTAINERS)
def test_bad_lists_are_clear_errors(container):
    with pytest.raises(ValueError, match=f"{container.__name__}.*empty"):
        container([])
    with pytest.raises(TypeError, match="item 1 must be a transform or a function, not 3"):
        container([T.ToTensor(), 3])
    with pytest.raises(ValueError, match=r"item 0 is the class ToTensor. Write ToTensor\("):
        container([T.ToTensor])
    for not_a_list in (T.ToTensor(), "steps", None):
        with pytest.raises(TypeError, match="must be a list"):
            container(not_a_list)
    with pytest.raises(fl.DataError, match="no input"):
        container([T.ToTensor()])()


@pytest.mark.parametrize("container", CONTAINERS)
def test_the_callers_list_is_neither_changed_nor_followed(container):
    steps = [digit(1), digit(2), digit(3)]
    op = container(steps)
    op(0.0, seed=3)
    assert steps == [digit(1), digit(2), digit(3)]
    steps.clear()
    assert op == container((digit(1), digit(2), digit(3)))


def test_nesting_has_a_limit():
    op = T.Fill(1)
    for container in itertools.islice(itertools.cycle(CONTAINERS), 32):
        op = container([op])
    assert epoch(T.from_json(op.to_json())).shape == IMAGES.shape
    with pytest.raises(ValueError, match="nest over 32"):
        T.Compose([op])


def test_random_apply_runs_all_or_nothing():
    assert shares(T.RandomApply([digit(1), digit(2)], p=0.3)) == pytest.approx({12: 0.3, 0: 0.7}, abs=0.025)
    assert shares(T.RandomApply([digit(1)], 0)) == {0: 1}
    assert shares(T.RandomApply([digit(1)], 1)) == {1: 1}


def test_random_choice_follows_its_weights():
    steps = [digit(1), digit(2), digit(3)]
    assert shares(T.RandomChoice(steps)) == pytest.approx(dict.fromkeys([1, 2, 3], 1 / 3), abs=0.025)
    assert shares(T.RandomChoice(steps, p=[1, 0, 3])) == pytest.approx({1: 0.25, 3: 0.75}, abs=0.025)
    assert shares(T.RandomChoice(steps, [0, 1e308, 1e308])) == pytest.approx({2: 0.5, 3: 0.5}, abs=0.025)


@pytest.mark.parametrize("weights", [[1], [0, 0], [-1, 2], [np.nan, 1], []])
def test_bad_weights(weights):
    with pytest.raises(ValueError, match="weights"):
        T.RandomChoice([digit(1), digit(2)], weights)


def test_random_order_gives_every_order_equally():
    expected = {int("".join(order)): 1 / 6 for order in itertools.permutations("123")}
    assert shares(T.RandomOrder([digit(1), digit(2), digit(3)])) == pytest.approx(expected, abs=0.025)


def test_nested_containers_draw_independently():
    coin = T.RandomApply([digit(1)])
    op = T.Compose([coin, T.RandomApply([digit(2), T.RandomChoice([coin, digit(3)])])])
    second = {"": 0.5, "2": 0.125, "21": 0.125, "23": 0.25}
    expected = {int(first + rest): share / 2 for first in "01" for rest, share in second.items()}
    assert shares(op) == pytest.approx(expected, abs=0.025)


def test_direct_calls_vary_unless_seeded():
    op = T.RandomChoice([digit(1), digit(2)])
    assert {float(op(0.0)) for _ in range(64)} == {1, 2}
    assert len({float(op(0.0, seed=5)) for _ in range(16)}) == 1


MIXED = [
    T.RandomOrder([T.RandomHorizontalFlip(), upside_down, T.Cutout(3)]),
    T.RandomChoice([T.ToPIL(), T.Compose([T.Pad(2), T.RandomCrop((9, 11))]), T.RandomApply([upside_down])]),
    T.RandomApply([T.ToPIL(), lambda image: image.rotate(10), T.RandomOrder([T.Pad(1), T.RandomCrop(5)])]),
    T.CenterCrop(6),
    T.PILToTensor(),
]


@pytest.mark.parametrize("options", [{"batch_size": 1}, {"batch_size": 23}, {"workers": 2}, {"fuse": False}])
def test_a_sample_does_not_depend_on_how_it_is_run(options):
    assert_same(epoch(MIXED, **options), epoch(MIXED))


def test_each_branch_gets_its_samples_as_one_batch():
    sizes = []

    class Counted(T.Transform):
        def apply(self, batch, drawn, spec):
            sizes.append(len(batch))
            return batch

    epoch(T.RandomChoice([Counted(), T.Compose([Counted()])]), batch_size=23)
    assert (len(sizes), sum(sizes)) == (2, 23)


def test_the_plan_groups_functions_and_fuses_around_and_inside():
    steps = [
        T.Pad(1),
        T.RandomCrop(9),
        upside_down,
        T.Compose([np.fliplr]),
        T.ToTensor(),
        T.Normalize(0.5, 0.5),
    ]
    inside = T.RandomApply([T.RandomHorizontalFlip(), T.Cutout(2)])
    plan = fl.Loader(fl.from_arrays({"image": IMAGES}).map([inside, *steps]), 4).explain().splitlines()
    fused = [line for line in plan if "fused" in line]
    for line, names in zip(
        fused, [("Flip", "Cutout"), ("Pad", "Crop"), ("ToTensor", "Normalize")], strict=True
    ):
        assert all(name in line for name in names)
    assert sum("python: upside_down > fliplr" in line for line in plan) == 1


def test_compose_is_flat_for_draws_and_other_steps_change_none():
    crop, flip = T.RandomCrop(5), T.RandomHorizontalFlip()
    assert_same(epoch(T.Compose([T.Compose([crop]), flip])), epoch([crop, flip]))
    assert_same(epoch([T.RandomApply([T.Fill(0)], 0), crop, np.copy, flip]), epoch([crop, flip]))


def test_several_outputs_are_the_next_steps_inputs():
    rows = np.arange(12).reshape(4, 3)
    op = T.Compose([T.Duplicate(), T.RandomApply([lambda a, b: (a, -b)], 1), T.Concatenate()])
    assert_same(op(rows[1]), np.array([3, 4, 5, -3, -4, -5]))
    assert_same(epoch(op, rows), np.hstack([rows, -rows]))


@pytest.mark.parametrize("container", CONTAINERS[1:])
def test_columns_of_a_sample_take_the_same_branch(container):
    op = container([lambda a, b: (a * 10 + 1, b * 10 + 1), lambda a, b: (a * 10 + 2, b * 10 + 2)])
    dataset = fl.from_arrays({"a": np.zeros(40, int), "b": np.zeros(40, int)}).map(op, ["a", "b"])
    batch = joined(fl.Loader(dataset, 16, seed=0))
    assert_same(batch["a"], batch["b"])
    assert len(set(batch["a"])) == 2


def test_text_goes_through_containers():
    results = epoch(T.RandomChoice([T.Fill("x"), str.upper, T.RandomApply([T.Fill("y")])]), ["a"] * 60)
    assert set(results) == {"x", "A", "y", "a"}


@pytest.mark.parametrize("step", [T.ToTensor(), T.HWC2CHW(), T.TypeCast("int32"), T.Duplicate()])
def test_branches_that_cannot_share_a_batch_are_refused_at_map_but_not_in_a_call(step):
    op = T.RandomApply([step], 1)
    with pytest.raises(fl.DataError, match="RandomApply.*cannot share a batch"):
        fl.from_arrays({"image": IMAGES}).map(op)
    assert_same(op(IMAGES[0]), step(IMAGES[0]))


def test_branches_may_differ_in_length():
    dataset = fl.from_arrays({"image": IMAGES}).map(T.RandomChoice([T.Pad((1, 0)), T.Pad((2, 0))]))
    assert dataset.columns["image"].shape == (9, None, 3)
    assert {sample["image"].shape for _ in range(3) for sample in dataset} == {(9, 13, 3), (9, 15, 3)}


def test_random_order_matches_each_order_run_alone():
    steps = [T.Pad((1, 0), fill=9), T.CenterCrop(7), T.Slice(slice(1, None))]
    finish = T.PadEnd([9, 9, 3])
    for image, result in zip(IMAGES, epoch([T.RandomOrder(steps), finish]), strict=True):
        orders = itertools.permutations(steps)
        assert any(np.array_equal(result, T.Compose([*order, finish])(image)) for order in orders)


def test_random_order_of_many_steps():
    assert_same(epoch(T.RandomOrder([lambda x: x + 1] * 40), np.zeros(9)), np.full(9, 40.0))


def test_an_error_in_a_branch_names_the_sample_of_the_dataset():
    labels = np.zeros(40, np.int64)
    labels[29] = 7
    with pytest.raises(fl.DataError, match="OneHot.*sample 29.*label 7"):
        epoch(T.RandomChoice([T.OneHot(3), T.OneHot(3)]), labels, shuffle=True)


def test_a_compose_is_deterministic_when_all_its_members_are():
    declared = fl.not_random(lambda image: image)
    assert not T.Compose([T.Pad(1), declared, T.Compose([T.ToPIL()])]).random
    assert T.Compose([declared, T.Compose([T.RandomCrop(2)])]).random
    assert T.Compose([T.Pad(1), upside_down]).random
    assert all(container([T.Pad(1)]).random for container in CONTAINERS[1:])
