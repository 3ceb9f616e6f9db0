"""Every case that was recorded by running MindSpore 2.10."""

import builtins
import json

import numpy as np
import pytest
from support import ROOT

import feedline as fl
from feedline import transforms as T

CASES = json.loads((ROOT / "tests/stored/mindspore/op-cases.json").read_text())["cases"]


def int32(*rows):
    return [np.array(row, np.int32) for row in rows]


# The right behaviour where MindSpore's is a defect.
CORRECTED = {
    "OneHot-09": fl.DataError,
    "OneHot-10": [0.5 * np.eye(3)[[0, 1]] + 0.5 / 3],
    "Slice-04": int32([50, 40, 30, 20, 10]),
    "Slice-15": int32([30, 40, 50]),
    "PadEnd-04": int32([[0, 1, 2, 3, 9], [4, 5, 6, 7, 9], [8, 9, 10, 11, 9]]),
    "PadEnd-10": [np.array([1, 16777217], np.int64)],
    "Unique-01": [np.array([3, 1, 2], np.int64), *int32([0, 1, 0, 2, 1, 0], [3, 2, 1])],
}


def build(node):
    match node:
        case list():
            return [build(item) for item in node]
        case {"op": name, "args": arguments}:
            return getattr(T, name)(*build(arguments))
        case {"dtype": dtype, "shape": shape, "data": data}:
            return np.array(data, dtype).reshape(shape)
        case {"slice": bounds}:
            return slice(*bounds)
        case {"ellipsis": True}:
            return ...
        case {"relational": name}:
            return T.Relational[name]
        case {"type": name}:
            return np.dtype("str" if name == "string" else name)
    return node


def call_directly(op, inputs, count):
    outputs = op(*inputs)
    assert isinstance(outputs, tuple) == (count > 1)
    return outputs if count > 1 else [outputs]


def run_in_loader(op, inputs, count):
    columns = {f"in{n}": [value] * 3 for n, value in enumerate(inputs)}
    names = tuple(f"out{n}" for n in range(count))
    dataset = fl.from_arrays(columns).map(T.from_json(op.to_json()), list(columns), names)
    return [column[2] for column in next(iter(fl.Loader(dataset, 3, workers=0, as_tuple=names)))]


def test_each_defect_has_its_right_answer():
    assert {case["id"] for case in CASES if "defect" in case} == set(CORRECTED)


@pytest.mark.parametrize("run", [call_directly, run_in_loader])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_case(case, run):
    expected = CORRECTED.get(case["id"]) or build(case.get("outputs")) or fl.DataError
    if case.get("when") == "construct" and "defect" not in case:
        with pytest.raises(getattr(builtins, case["error"])):
            build(case)
        return
    op, inputs = build(case), build(case["inputs"])
    if expected is fl.DataError:
        with pytest.raises(fl.DataError, match=case["op"]):
            run(op, inputs, 1)
        return
    for got, wanted in zip(run(op, inputs, len(expected)), expected, strict=True):
        np.testing.assert_array_equal(got, wanted, strict=wanted.dtype.kind != "U")
        assert (got.shape, got.dtype.kind) == (wanted.shape, wanted.dtype.kind)
