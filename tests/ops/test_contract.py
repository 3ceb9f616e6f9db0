"""What every transform promises. A new one joins by adding a line to a `cases_*.py` beside this file."""

import copy
import json
import pickle
from dataclasses import replace

import numpy as np
import pytest
from ops.catalogue import (
    ALL_ROWS,
    ON_OBJECTS,
    Case,
    all_cases,
    call_directly,
    columns_of,
    make_dataset,
    rows_of,
    to_plain,
)
from ops.test_plugin import build
from support import assert_same, noise

import feedline as fl
from feedline import transforms as T
from feedline.interop.transform_json import list_built_ins
from feedline.ops.step import Operation

CASES = all_cases()


def title(case):
    return type(case.op).__name__ if isinstance(case, Case) else case


@pytest.fixture(scope="module", params=[*CASES, "Plugin"], ids=title)
def case(request, tmp_path_factory):
    if request.param != "Plugin":
        return request.param
    library = build(tmp_path_factory.mktemp("plugin") / "libexample.so", "cc", "-std=c99")
    return Case(T.Plugin(library, "add", "3"), noise(5, 4, 7, 3))


def test_every_public_transform_has_a_case():
    public = [getattr(T, name) for name in T.__all__]
    transforms = {value for value in public if isinstance(value, type) and issubclass(value, Operation)}
    covered = {type(case.op) for case in CASES} | {T.Plugin, T.RandomForegroundCrop, *map(type, ON_OBJECTS)}
    assert (transforms | set(list_built_ins().values())) - covered == {T.Transform}


@pytest.mark.parametrize("fuse", [True, False])
def test_the_input_is_untouched_even_when_the_result_is_edited(case, fuse):
    before = copy.deepcopy(case.inputs)
    if case.across_batch:
        results = (
            fl.Loader(make_dataset(case), ALL_ROWS, workers=0, batch_ops=case.op, fuse=fuse).peek().values()
        )
    else:
        rows_of(case, fuse=fuse)
        results = [
            *call_directly(case, 0),
            *fl.Loader(make_dataset(case), 1, workers=0, fuse=fuse).peek().values(),
        ]
    for result in results:
        if isinstance(result, np.ndarray):
            result[...] = result == 0
    assert_same(case.inputs, before)


def test_the_spec_is_true(case):
    specs = make_dataset(case).columns
    if case.across_batch:
        specs = dict(zip(specs, case.op.spec(tuple(specs.values())), strict=True))
    for spec, rows in zip(specs.values(), rows_of(case).values(), strict=True):
        assert len(rows) == len(columns_of(case)["image"])
        for row in map(np.asarray, rows):
            assert fl.Spec(row.dtype).dtype == spec.dtype
            assert all(
                promised in (None, length) for promised, length in zip(spec.shape, row.shape, strict=True)
            )


def test_the_seed_alone_decides(case):
    first = rows_of(case)
    if not case.across_batch:
        assert_same(rows_of(case, 1), first)
        assert_same(rows_of(case, 3), first)
    others = [pickle.dumps(rows_of(case, seed=seed)) for seed in (0, 1, 2)]
    assert others[0] == pickle.dumps(rows_of(case))
    assert (len(set(others)) > 1) == (case.op.random and not case.has_one_outcome)


def test_a_direct_call_is_a_batch_of_one(case):
    if case.across_batch:
        with pytest.raises(ValueError, match="batch_ops"):
            call_directly(case, 0)
        return
    for row in range(len(columns_of(case)["image"])):
        # A direct call draws as the first sample of an epoch does.
        alone = rows_of(case, seed=5 + row, fuse=False, rows=[row])
        direct = tuple(map(to_plain, call_directly(case, row, seed=5 + row)))
        assert_same(direct, tuple(samples[0] for samples in alone.values()))


def test_fused_equals_unfused(case):
    for fused, unfused in zip(rows_of(case).values(), rows_of(case, fuse=False).values(), strict=True):
        for got, expected in zip(fused, unfused, strict=True):
            if np.asarray(expected).dtype == np.float32:
                np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-5, strict=True)
            else:
                assert_same(got, expected)


def test_json_gives_back_an_equal_transform(case):
    text = case.op.to_json()
    loaded = T.from_json(text, allow_plugins=True)
    assert (loaded, hash(loaded), loaded.to_json()) == (case.op, hash(case.op), text)
    json.loads(text, parse_constant=pytest.fail)
    assert_same(rows_of(replace(case, op=loaded)), rows_of(case))


def test_it_cannot_be_changed(case):
    for name in [*vars(case.op), "other"]:
        with pytest.raises(AttributeError):
            setattr(case.op, name, None)
