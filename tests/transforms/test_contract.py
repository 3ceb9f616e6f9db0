"""What every transform promises. A new one joins by adding a line to a `cases_*.py` beside this file."""

import copy
import json
import pickle

import numpy as np
import pytest
from support import assert_same, joined, noise
from transforms.catalogue import Case, all_cases
from transforms.test_plugin import build

import feedline as fl
from feedline import transforms as T
from feedline.transforms.base import Operation
from feedline.transforms.names import built_ins

CASES = all_cases()
WHOLE = 1000


def title(case):
    return type(case.op).__name__ if isinstance(case, Case) else case


@pytest.fixture(scope="module", params=[*CASES, "Plugin"], ids=title)
def case(request, tmp_path_factory):
    if request.param != "Plugin":
        return request.param
    library = build(tmp_path_factory.mktemp("plugin") / "libexample.so", "cc", "-std=c99")
    return Case(T.Plugin(library, "add", "3"), noise(5, 4, 7, 3))


def columns_of(case):
    inputs = case.inputs if isinstance(case.inputs, tuple) else (case.inputs,)
    return dict(zip(("image", "label"), inputs, strict=False))


def called(case, row, seed=0):
    results = case.op(*(column[row] for column in columns_of(case).values()), seed=seed)
    return results if isinstance(results, tuple) else (results,)


def mapped(case):
    source = fl.from_arrays(columns_of(case), layout=case.layout)
    if case.across_batch:
        return source
    outputs = [f"output {number}" for number in range(len(called(case, 0)))]
    return source.map(case.op, list(source.columns), outputs).keep(outputs)


def plain(value):
    return value if isinstance(value, str | bytes) else np.asarray(value)


def rows_of(case, batch_size=WHOLE, seed=0, **options):
    """For each output, a list of its samples. Those that vary in shape cross the Loader as pickles."""
    dataset = mapped(case)
    varying = [name for name, spec in dataset.columns.items() if None in spec.shape]
    for name in varying:
        dataset = dataset.map(lambda value: pickle.dumps(plain(value)), name)
    mixing = case.op if case.across_batch else None
    batch = joined(fl.Loader(dataset, batch_size, seed=seed, workers=0, batch_ops=mixing, **options))
    return {name: list(map(pickle.loads if name in varying else plain, batch[name])) for name in batch}


def test_every_public_transform_has_a_case():
    public = [getattr(T, name) for name in T.__all__]
    transforms = {each for each in public if isinstance(each, type) and issubclass(each, Operation)}
    covered = {type(case.op) for case in CASES} | {T.Plugin}
    assert (transforms | set(built_ins().values())) - covered == {T.Transform}


@pytest.mark.parametrize("fuse", [True, False])
def test_the_input_is_untouched_even_when_the_result_is_edited(case, fuse):
    before = copy.deepcopy(case.inputs)
    if case.across_batch:
        results = fl.Loader(mapped(case), WHOLE, workers=0, batch_ops=case.op, fuse=fuse).peek().values()
    else:
        rows_of(case, fuse=fuse)
        results = [*called(case, 0), *fl.Loader(mapped(case), 1, workers=0, fuse=fuse).peek().values()]
    for result in results:
        if isinstance(result, np.ndarray):
            result[...] = result == 0
    assert_same(case.inputs, before)


def test_the_spec_is_true(case):
    specs = mapped(case).columns
    if case.across_batch:
        specs = dict(zip(specs, case.op.spec(tuple(specs.values())), strict=True))
    for spec, rows in zip(specs.values(), rows_of(case).values(), strict=True):
        assert len(rows) == len(columns_of(case)["image"])
        for row in map(np.asarray, rows):
            assert fl.Spec(row.dtype).dtype == spec.dtype
            assert all(
                promised in (None, found) for promised, found in zip(spec.shape, row.shape, strict=True)
            )


def test_the_seed_alone_decides(case):
    first = rows_of(case)
    if not case.across_batch:
        assert_same(rows_of(case, 1), first)
        assert_same(rows_of(case, 3), first)
    others = [pickle.dumps(rows_of(case, seed=seed)) for seed in (0, 1, 2)]
    assert others[0] == pickle.dumps(rows_of(case))
    assert case.op.random or len(set(others)) == 1


def test_a_direct_call_is_a_batch_of_one(case):
    if case.across_batch:
        with pytest.raises(ValueError, match="batch_ops"):
            called(case, 0)
        return
    assert_same(tuple(map(plain, called(case, 1, seed=5))), tuple(map(plain, called(case, 1, seed=5))))
    if not case.op.random:
        for row, batched in enumerate(zip(*rows_of(case, fuse=False).values(), strict=True)):
            assert_same(tuple(map(plain, called(case, row))), batched)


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
    assert_same(rows_of(Case(loaded, case.inputs, case.layout, case.across_batch)), rows_of(case))


def test_it_cannot_be_changed(case):
    for name in [*vars(case.op), "other"]:
        with pytest.raises(AttributeError):
            setattr(case.op, name, None)
