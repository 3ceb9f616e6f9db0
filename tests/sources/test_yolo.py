"""YOLO's folders, as tools write them."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import shared

import feedline as fl
from feedline.sources.open import survey


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("split", ["train", "val", "test"])
def test_roboflow_is_as_plain_parsing(split):
    top = shared("data/dense/roboflow-yolo")
    dataset = fl.yolo(top / "data.yaml", split)
    assert (dataset.classes, survey(top)) == (["cone", "cube"], ("YOLO", ("train", "val", "test")))
    assert len(dataset) == len([*(top / split.replace("val", "valid") / "images").iterdir()])
    for sample in dataset:
        text = Path(sample["path"].replace("/images/", "/labels/")).with_suffix(".txt").read_text()
        rows = np.array(text.split(), float).reshape(-1, 5)
        corners = np.hstack([rows[:, 1:3] - rows[:, 3:] / 2, rows[:, 1:3] + rows[:, 3:] / 2]).clip(0, 1)
        with Image.open(sample["path"]) as image:
            np.testing.assert_allclose(sample["objects"]["boxes"], corners * (image.size * 2), atol=1e-3)
        assert sample["objects"]["labels"].tolist() == rows[:, 0].tolist()
    assert fl.from_json(dataset.to_json()) == dataset
