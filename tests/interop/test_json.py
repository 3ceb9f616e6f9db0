import dataclasses
import enum
import functools
import json
import pickle
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import pytest
from support import ROOT, assert_same, noise

import feedline as fl
from feedline import transforms as T

IMAGE = noise(9, 11, 3)


@T.register
def shift(image, rng, by=1):
    return np.roll(image, rng.integers(9) * by, axis=0)


@T.register("mine.double")
@fl.not_random
def double(image):
    return image * 2


@T.register
@dataclasses.dataclass
class Offset:
    amount: int = 1

    def __call__(self, image):
        return image + self.amount


class Mood(enum.Enum):
    CALM = "c"


@T.register
class Holder(T.Transform):
    anything: Any = None
    moods: Mood | None = None
    steps: Sequence[Any] = ()

    def apply(self, batch, drawn, spec):
        return batch


flip = T.register("upside_down")(functools.partial(np.flip, axis=0))


@pytest.mark.parametrize(
    "step",
    [
        shift,
        double,
        flip,
        functools.partial(shift, by=3),
        fl.not_random(functools.partial(double)),
        Offset(4),
        fl.not_random(Offset()),
        Holder(moods=Mood.CALM, steps=[[T.Pad(1)], [T.Pad(2), T.ToPIL()]]),
        T.Views([[T.RandomCrop(4), shift], [double]]),
    ],
)
def test_own_steps_round_trip_to_the_same_bytes(step):
    op = T.Compose([step])
    again = T.from_json(op.to_json())
    assert (again, hash(again), again.random) == (op, hash(op), op.random)
    assert_same(again(IMAGE, seed=4), op(IMAGE, seed=4))


@pytest.mark.parametrize(
    "value",
    [
        2**64 - 1,
        -0.0,
        float("nan"),
        -np.inf,
        'quote" \\ \0 é \udc80 😀',
        b"\0\xff",
        {"op": "Pad", "$float": {"a": 1}},
        slice(None, -1),
        np.array([[0.1, -np.nan], [np.inf, -0.0]], np.float16),
        np.array(2**64 - 1, np.uint64),
        np.zeros((0, 3), bool),
        np.array(["a", "bcd"]),
        np.array(["a"], "U7"),
        np.array([b"\xff", b""]),
    ],
    ids=ascii,
)
def test_special_values_survive_as_strict_json(value):
    op = T.Lambda(functools.partial(shift, by=value))
    json.loads(op.to_json().encode("ascii"), parse_constant=pytest.fail)
    assert T.from_json(op.to_json()) == op


def test_saving_changes_nothing_and_writes_defaults_out():
    op = T.RandomApply([T.RandomCrop(4)])
    before = pickle.dumps(op)
    crop = {"size": 4, "padding": None, "pad_if_needed": False, "fill": 0, "padding_mode": "constant"}
    crop["max_class_share"] = None
    expected = {"feedline": 1, "op": "RandomApply", "transforms": [{"op": "RandomCrop", **crop}], "prob": 0.5}
    assert json.loads(op.to_json()) == expected
    assert pickle.dumps(op) == before


def test_the_stored_example_still_loads():
    text = (ROOT / "tests/stored/transform-1.json").read_text()
    op = T.Compose(
        [
            T.RandomCrop((8, 6), 4, padding_mode="reflect"),
            T.RandomChoice(
                [T.Slice(slice(None, None, -1), ..., [2, 1, 0]), functools.partial(shift, by=2)], [1, 3]
            ),
            T.Fill(-np.inf),
            T.Mask(T.Relational.GE, b"\0\xff", np.int8),
            T.Concatenate(prepend=np.array([1.5, np.nan], np.float32)),
        ]
    )
    assert T.from_json(text) == op


@pytest.mark.parametrize("encoding", [None, "utf-8", "utf-8-sig", "utf-16"])
def test_text_as_people_type_and_save_it(encoding):
    text = f'[{{"op": "RandomHorizontalFlip", "p": 1}},\r\n{T.ToTensor().to_json()}, {{"op": "shift"}}]\r\n'
    given = text.encode(encoding) if encoding else "\ufeff" + text
    assert T.from_json(given) == T.Compose([T.RandomHorizontalFlip(1), T.ToTensor(), shift])


def ends(array):
    return f'{{"op": "Concatenate", "append": {array}}}'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[{"op": "ToTensor"}, {"op": "randomcorp"}]', r"At \[1\] .*'randomcorp'. Did you mean 'RandomCrop'"),
        (
            '{"op": "Compose", "transforms": [{"op": "Pad", "pading": 1}]}',
            r"transforms\[0\] .*mean 'padding'",
        ),
        ('{"op": "shift", "byy": 1}', "Did you mean 'by'"),
        ('{"op": "Mask", "operator": "eq", "constant": 1}', "Did you mean 'EQ'"),
        ('{"op": "Fill", "fill_value": {"$byte": ""}}', r"At fill_value .*mean '\$bytes'"),
        ('{"op": "Pad"}', "missing.*padding"),
        ('{"op": "Pad", "padding": "3"}', "padding must be"),
        ('{"Op": "Pad"}', "'op' is missing, among .'Op'"),
        ('{"op": "Pad", "padding": 1, "padding": 2}', "'padding' appears twice"),
        ('{"op": "Pad",\n}', "line 2 column 1|trailing comma"),
        ('{"op": "Slice", "slices": 1}', "At slices .*expected a list"),
        ('{"feedline": 2, "op": "ToTensor"}', "version 2.*Upgrade"),
        ('{"feedline": true, "op": "ToTensor"}', "version True"),
        ('{"feedline": 1, "source": {}}', "fl.from_json"),
        ('["ToTensor"]', r"At \[0\] .*expected an object"),
        ("[]", "empty"),
        ("", "not valid JSON"),
        ("steps.json", "text, not its name"),
        (ends('{"$array": [1.5], "dtype": "int32"}'), "only int32 values"),
        (ends('{"$array": [256], "dtype": "uint8"}'), "256 out of bounds"),
        (ends('{"$array": [[1], 2], "dtype": "uint8"}'), "equal length"),
        (ends('{"$array": [1], "dtype": "object"}'), "not a dtype"),
        (ends('{"$array": ["abc"], "dtype": "U2"}'), "do not fit"),
        (ends('{"$array": ["a", "b"], "dtype": "U500000000"}'), "over 1 GiB"),
        pytest.param("[" * 200 + "]" * 200, "limit of 150 levels", id="deep"),
        pytest.param("[" * 10**6, "limit of 150 levels", id="deeper"),
    ],
)
def test_a_fault_is_named_with_its_place(text, message):
    with pytest.raises(fl.DataError, match=message):
        T.from_json(text)


def test_size_has_a_limit_both_ways(monkeypatch):
    text = T.RandomCrop(4).to_json()
    monkeypatch.setattr("feedline.ops.serialize.MAX_CHARACTERS", 20)
    for attempt in (T.RandomCrop(4).to_json, lambda: T.from_json(text)):
        with pytest.raises(fl.DataError, match="over the limit"):
            attempt()


@pytest.mark.parametrize("given", [ROOT / "steps.json", {"op": "ToTensor"}, None])
def test_only_text_is_taken(given):
    with pytest.raises(TypeError, match="takes text"):
        T.from_json(given)


class Heir(Holder):
    pass


@pytest.mark.parametrize("step", [lambda x: x, abs, Heir(), functools.wraps(double)(lambda x: x)])
def test_saving_an_unregistered_step_says_how_to_register(step):
    with pytest.raises(ValueError, match="@T.register"):
        T.RandomOrder([step]).to_json()


def test_an_argument_that_json_cannot_hold_is_named():
    with pytest.raises(ValueError, match="{1, 2} cannot be saved"):
        Holder({1, 2}).to_json()


@pytest.mark.parametrize("name", ["this", "this.s", "this:s", "Lambda"])
def test_loading_imports_nothing_that_the_text_names(name):
    with pytest.raises(fl.DataError, match="no step.*@T.register"):
        T.from_json(json.dumps({"op": name, "registered": True}))
    assert "this" not in sys.modules


def test_bad_registrations():
    with pytest.raises(ValueError, match="not empty"):
        T.register("")(lambda x: x)
    with pytest.raises(TypeError, match="no name of its own"):
        T.register(lambda x: x)
    with pytest.raises(TypeError, match="function or a Transform"):
        T.register("three")(3)


def test_a_later_registration_replaces_an_earlier_one():
    for amount in (1, 2):
        T.register("cell")(lambda x, amount=amount: x + amount)
    assert T.from_json('{"op": "cell"}')(0) == 2
