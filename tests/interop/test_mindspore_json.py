"""Operations as MindSpore 2.10 serialized them. Each is stored under the call that made it."""

import json

import numpy as np
import pytest
from support import ROOT

import feedline as fl
from feedline import transforms as T

ENTRIES = json.loads((ROOT / "tests/stored/mindspore/operations.json").read_text())
TEN = (-10, 10)
TURN = T.RandomAffine(TEN, (0, 0), (1, 1), (0, 0, 0, 0))

OURS = {
    "X.Fill(0.1)": T.Fill(0.1),
    'X.Fill("a")': T.Fill("a"),
    "X.Mask(X.Relational.GT, 3, ms.int32)": T.Mask(T.Relational.GT, 3, "int32"),
    'X.Mask(X.Relational.LE, "b")': T.Mask(T.Relational.LE, "b"),
    "X.PadEnd([None, 3], 1)": T.PadEnd([None, 3], 1),
    "X.Concatenate(0, i, i + 1)": T.Concatenate(0, np.int32([1]), np.int32([2])),
    "X.Duplicate()": T.Duplicate(),
    "X.Unique()": T.Unique(),
    "X.RandomApply": T.RandomApply([T.Fill(True), T.HWC2CHW()], 0.3),
    "X.RandomChoice": T.RandomChoice([T.Fill(1), T.Compose([T.Fill(2), T.Fill(3)])]),
    "X.RandomOrder([V.Pad": T.RandomOrder(
        [T.Pad(2, padding_mode="reflect"), T.RandomCrop(3, 1), T.RandomRotation(TEN), T.Resize((3, 4))]
    ),
    "X.RandomOrder([V.RandomAffine": T.RandomOrder(
        [TURN, T.RandomResizedCrop(4), T.ColorJitter((0.9, 1.1), (1, 1), (1, 1), (0, 0)), T.CenterCrop(4)]
    ),
    "V.Pad": T.Pad((1, 2, 1, 2), (1, 2, 3), "edge"),
    "V.HorizontalFlip": T.RandomHorizontalFlip(1),
    "V.VerticalFlip": T.RandomVerticalFlip(1),
    "V.RandomVerticalFlip": T.RandomVerticalFlip(0.2),
    "V.RandomColorAdjust": T.ColorJitter((0.6, 1.4), (0.6, 1.4), (0.6, 1.4), (-0.1, 0.1)),
    "V.RandomRotation": T.RandomRotation(TEN, "bilinear", True, (1, 2), 7),
    "V.RandomAffine(10)": TURN,
    "V.RandomAffine(10, (-0.1": T.RandomAffine(TEN, (0.1, 0.2), (0.9, 1.1), (-5, 5, 0, 0)),
    "V.RandomPerspective": T.RandomPerspective(interpolation="bicubic"),
    "V.GaussianBlur(3, 1.5)": T.GaussianBlur(3, 1.5),
    "V.GaussianBlur(3)": T.GaussianBlur(3, 0.8),
    "V.RandomErasing": T.RandomErasing(),
    "V.RandomGrayscale": T.RandomGrayscale(),
    "V.CutOut": T.Compose([T.Cutout(4)] * 2),
    "V.RandAugment": T.RandAugment(fill=0),
    "V.TrivialAugmentWide": T.TrivialAugmentWide(fill=0),
    "V.AutoAugment": T.AutoAugment("cifar10", fill=0),
    "V.RandomInvert": T.RandomInvert(),
    "V.Invert": T.RandomInvert(1),
    "V.RandomEqualize": T.RandomEqualize(),
    "V.Equalize": T.RandomEqualize(1),
    "V.RandomAutoContrast": T.RandomAutocontrast(),
    "V.AutoContrast()": T.RandomAutocontrast(1),
    "V.RandomAdjustSharpness": T.RandomAdjustSharpness(2),
    "V.Posterize": T.RandomPosterize(3, 1),
    "V.Solarize(100)": T.RandomSolarize(100, 1),
    "V.ToPIL": T.ToPIL(),
    "V.ToNumpy": T.Slice(None),
    "V.ToTensor": T.Compose([T.ToTensor(), T.TypeCast("float16")]),
    "V.RandomCropDecodeResize": T.Compose([T.Decode(), T.RandomResizedCrop(8)]),
    "V.Resize((3, 3), V.Inter.PILCUBIC)": T.Resize((3, 3), "bicubic"),
    "V.Resize(3, V.Inter.NEAREST)": T.Resize(3, "nearest"),
    "V.Resize(3, V.Inter.ANTIALIAS)": T.Resize(3, "lanczos"),
    # The rest cannot carry over, and the error names why.
    "V.Resize(3, V.Inter.AREA)": "Resize with interpolation=3",
    "V.RandomAffine(10, (0.1": "RandomAffine with translate",
    "V.GaussianBlur((3, 5))": "another sigma on each axis",
    "V.Solarize((10, 20))": "Solarize with threshold",
    "V.AutoContrast(5)": "AutoContrast with cutoff=5",
    "V.RandomResizedCrop": "max_attempts=3",
    "V.RandomLighting": "RandomLighting",
    "X.Slice": "Slice",
    "X.Plugin": "Plugin",
    "lambda": "<lambda>",
}


@pytest.mark.parametrize("call", ENTRIES)
def test_entry(call):
    (expected,) = (ours for start, ours in OURS.items() if call.startswith(start))
    if isinstance(expected, str):
        with pytest.raises(fl.DataError, match=f"{expected}.*cannot carry over"):
            T.from_json(json.dumps(ENTRIES[call]), allow_plugins=True)
    else:
        assert T.from_json(json.dumps(ENTRIES[call])) == expected


def test_a_setting_that_is_not_known_is_never_dropped():
    entry = {"tensor_op_name": "RandomHorizontalFlip", "tensor_op_params": {"prob": 0.5, "twice": True}}
    with pytest.raises(fl.DataError, match=r"At \[0\].*twice=True cannot carry over"):
        T.from_json(json.dumps([entry]))


def test_our_steps_can_be_written_into_its_lists():
    steps = [{"op": "Slice", "slices": [1]}, {"tensor_op_name": "Duplicate", "tensor_op_params": None}]
    entry = {"tensor_op_name": "Compose", "tensor_op_params": {"transforms": steps}}
    assert T.from_json(json.dumps(entry)) == T.Compose([T.Slice(1), T.Duplicate()])
