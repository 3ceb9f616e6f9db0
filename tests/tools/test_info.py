import numpy as np
import pytest
from support import noise, shards, shared
from support.commanding import Commands, write_cifar, write_images

import feedline as fl


class TestCommand(Commands):
    def test_real_cifar(self):
        found = self.feedline("info", shared("data/cifar-10-batches-bin"), "--json").json
        train, test = found["splits"]["train"], found["splits"]["test"]
        assert (found["format"], train["rows"], test["rows"]) == ("CIFAR-10", 10_000, 2000)
        assert train["columns"] == {"image": "uint8 32x32x3 HWC", "label": "int64"}
        assert [*train["class_counts"].values()] == [981, 1003, 994, 982, 1033, 969, 999, 988, 1045, 1006]
        assert test["class_counts"]["truck"] == 203

    def test_folders_are_counted_without_decoding(self, tmp_path):
        names = ["train/[b]\x1b\n/1.jpg", "train/猫/2.jpg", "train/猫/3.jpg", "val/猫/4.jpg", "test/5.jpg"]
        done = self.feedline("info", write_images(tmp_path, dict.fromkeys(names, b"not an image")))
        lines = done.out.splitlines()
        assert lines[:2] == ["format  image folder", "splits  train (3 rows), val (1 rows), test (1 rows)"]
        assert lines[-3:] == [
            "class      train  val  test",
            r"[b]\x1b\n      1    0     -",
            "猫             2    1     -",
        ]

    def test_shards(self, tmp_path):
        shards.write_tar(tmp_path / "tar/0.tar", shards.tar_samples(range(7)))
        found = self.feedline("info", "tar/*.tar", "--json").json
        assert found["format"] == "WebDataset"
        assert found["splits"]["all"]["class_counts"] == {"0": 3, "1": 2, "2": 2}

    def test_converted_cifar(self, tmp_path):
        labels = write_cifar(tmp_path / "data")["train"][:, 0]
        self.feedline("convert", "data", "c.mindrecord")
        train = self.feedline("info", "c.mindrecord", "--json").json["splits"]["train"]
        assert [*train["class_counts"].values()] == np.bincount(labels, minlength=10).tolist()

    @pytest.mark.parametrize(
        ("labels", "last"), [(range(250), "and 50 more"), ([0.5] * 250, "label   float")]
    )
    def test_many_classes_or_none(self, labels, last):
        fl.write_mindrecord(fl.from_arrays({"x": noise(250, 2), "label": [*labels]}), "x.mindrecord")
        assert any(
            line.startswith(last) for line in self.feedline("info", "x.mindrecord").out.splitlines()[-2:]
        )

    @pytest.mark.parametrize("command", ["info", "stats", "preview", "check"])
    def test_help_and_a_missing_path(self, command):
        assert f"Examples:\n    feedline {command} " in self.feedline(command, "--help").out
        done = self.feedline(command, "nowhere")
        assert (done.status, done.out) == (1, "")
        assert done.err.startswith("error: ")
        assert "nowhere" in done.err
