import itertools
import threading

import pytest
from support import assert_same, reference
from support.loading import augmented, labels, numbers

import feedline as fl
from feedline.samplers import Lanes


def first(count, batches):
    return list(itertools.islice(batches, count))


@pytest.mark.parametrize("last", ["keep", "drop", "pad"])
@pytest.mark.parametrize(
    "order", [{"shuffle": True}, {"sampler": Lanes(2), "rank": 1, "world_size": 2}], ids=["shuffled", "lanes"]
)
def test_it_gives_the_batches_and_states_of_epoch_after_epoch(order, last):
    endless, plain = (fl.Loader(augmented(23), 5, seed=1, last=last, workers=2, **order) for _ in range(2))
    expected = [(batch, plain.state_dict()) for _ in range(3) for batch in plain]
    made = first(len(expected), ((batch, endless.state_dict()) for batch in endless.forever()))
    assert_same([batch for batch, _ in made], [batch for batch, _ in expected])
    assert [state for _, state in made] == [state for _, state in expected]
    assert (endless.epoch, endless.stats()["samples"]) == (3, plain.stats()["samples"])


@pytest.mark.parametrize("resident", [False, True])
def test_steps_on_a_device_draw_for_the_right_epoch(resident):
    torch = reference("torch")
    options = {"seed": 1, "output": "torch", "device": "cpu", "resident": resident}
    endless, plain = (fl.Loader(augmented(11), 4, **options) for _ in range(2))
    torch.testing.assert_close(first(9, endless.forever()), [*plain, *plain, *plain])


def test_breaking_off_and_resuming_lose_nothing():
    loader, resumed = (fl.Loader(numbers(10), 4, shuffle=True, seed=1, workers=1) for _ in range(2))
    whole = labels(first(9, loader.forever()))
    loader.set_epoch(0)
    assert labels(first(4, loader.forever()) + first(1, loader.forever())) == whole[:5]
    assert (loader.epoch, labels([loader.peek()])) == (1, whole[5:6])
    resumed.load_state_dict(loader.state_dict())
    assert labels(first(4, resumed.forever())) == whole[5:]
    assert labels(loader) == whole[5:6]


def test_a_state_with_no_whole_step_left_goes_on_with_the_next_epoch():
    saved, resumed = fl.Loader(numbers(10), 4, seed=0), fl.Loader(numbers(10), 5, last="drop")
    first(2, saved)
    resumed.load_state_dict(saved.state_dict())
    assert labels(first(1, resumed.forever())) == [[0, 1, 2, 3, 4]]
    assert resumed.epoch == 1


def test_workers_begin_the_next_epoch_before_this_one_ends():
    calls, has_begun = itertools.count(), threading.Event()

    def noted(label):
        if label == 5 and next(calls):
            has_begun.set()
        return label

    batches = fl.Loader(numbers(8).map(noted), 8, workers=2).forever()
    next(batches)
    assert has_begun.wait(30)


def test_an_epoch_of_no_steps_is_refused():
    with pytest.raises(ValueError, match=r"never give a batch.*Lower batch_size"):
        next(fl.Loader(numbers(3), 4, last="drop").forever())
