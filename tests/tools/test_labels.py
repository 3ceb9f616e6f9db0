from pathlib import Path

import pytest
from support.commanding import Commands, write_images

import feedline as fl


class TestLabels(Commands):
    @pytest.fixture(autouse=True)
    def _sheet(self, tmp_path):
        write_images(tmp_path / "photos", {"007.png": 0, "8.png": 1, "9.png": 2})
        (tmp_path / "labels.csv").write_text("id,breed\n9,pug\n007,collie\n8,pug\n")

    def test_info_counts_them(self):
        found = self.feedline("info", "photos", "--labels", "labels.csv", "--json").json
        assert found["splits"]["all"]["class_counts"] == {"collie": 1, "pug": 2}

    def test_convert_stores_them(self):
        assert not self.feedline("convert", "photos", "out.mindrecord", "--labels", "labels.csv").status
        stored = fl.open("out.mindrecord")
        assert (stored.keep("label").arrays()["label"].tolist(), stored.classes) == (
            [1, 0, 1],
            ["collie", "pug"],
        )

    @pytest.mark.parametrize("command", ["run", "stats", "preview", "check"])
    def test_the_others_read_the_table(self, command):
        Path("labels.csv").write_text("id,breed\n9,pug\n10,pug\n")
        done = self.feedline(command, "photos", "--labels", "labels.csv")
        assert done.status == 1
        assert "line 3 names it" in " ".join((done.out + done.err).split())

    def test_a_split_is_refused(self):
        assert (
            "leave --split out"
            in self.feedline("stats", "photos", "--labels", "labels.csv", "--split", "val").err
        )
