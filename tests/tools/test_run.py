import json
import re
import subprocess
import sys

import numpy as np
import pytest
from support import shared

import feedline as fl
from feedline import transforms as T
from feedline.tools.demo_data import draw_shapes


def run(*arguments):
    command = [sys.executable, "-m", "feedline", "run", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=200)


def report_of(*arguments):
    done = run(*arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture
def shapes(tmp_path):
    return draw_shapes(tmp_path / "shapes", rows_a_file=30)


def test_shapes_are_balanced_named_and_distinct(shapes):
    train = fl.cifar10(shapes)
    rows = train.arrays()
    assert train.classes[:2] == ["disc", "ring"]
    assert np.bincount(rows["label"]).tolist() == [15] * 10
    assert len(np.unique(rows["image"], axis=0)) == 150


def test_without_data_it_says_that_it_draws_shapes():
    done = run("--epochs", 2)
    assert "drawn shapes" in done.stderr
    assert "RandomCrop" in done.stdout
    assert re.findall(r"^(.*): 10,000 images in", done.stdout, re.MULTILINE) == [
        "epoch 1",
        "epoch 2",
        "steady, from epoch 2 to 2",
    ]


def test_the_steady_rate_is_of_enough_epochs_after_the_first(shapes):
    report = report_of(shapes, "--epochs", 1, "--seconds", 0.3)
    times = [epoch["seconds"] for epoch in report["epochs"][1:]]
    assert sum(times[:-1]) < 0.3 <= sum(times)
    assert report["steady"]["images_a_second"] == pytest.approx(150 * len(times) / sum(times))


def test_photos_get_the_photo_recipe():
    report = report_of(shared("data/photos"), "--epochs", 1)
    assert "RandomResizedCrop" in report["plan"]
    assert [epoch["images"] for epoch in report["epochs"]] == [150]


def test_a_pipeline_replaces_the_usual_recipe(shapes, tmp_path):
    (tmp_path / "steps.json").write_text(T.CenterCrop(20).to_json())
    plan = report_of(shapes, "--pipeline", tmp_path / "steps.json")["plan"]
    assert "CenterCrop" in plan
    assert "RandomCrop" not in plan


def test_a_saved_dataset_needs_no_data(shapes, tmp_path):
    (tmp_path / "saved.json").write_text(fl.cifar10(shapes, "test").to_json())
    assert report_of("--pipeline", tmp_path / "saved.json")["epochs"][0]["images"] == 30


def test_a_mistake_is_a_message(tmp_path):
    done = run(tmp_path / "nowhere")
    assert done.returncode == 1
    assert done.stderr.startswith("error: ")
    assert "nowhere" in done.stderr
    assert "Traceback" not in done.stderr
