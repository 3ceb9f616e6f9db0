import base64
import io
import os
import sys
import warnings
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image
from support import noise, shards
from support.commanding import Commands, write_cifar, write_images


def names(groups):
    return [[os.path.basename(place["path"]) for place in group] for group in groups]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


class TestCommand(Commands):
    def test_a_clean_folder(self, tmp_path):
        # The same bytes in another shape are another image.
        write_images(tmp_path, {"a/1.png": noise(4, 6, 3), "b/2.png": noise(6, 4, 3), "b/3.png": 3})
        done = self.feedline("check", ".", "--json")
        assert done.status == 0
        assert [done.json[key] for key in ("unreadable", "duplicates", "shared", "conflicts")] == [[]] * 4
        assert not done.json["balance"]["all"]["imbalanced"]

    def test_each_kind_of_finding(self, tmp_path):
        train = {"cat/a.png": 1, "cat/a2.bmp": 1, "cat/b.png": 2, "cat/c.png": 3, "dog/c2.png": 3}
        others = {"val/cat/b2.png": 2, "test/b3.png": 2, "test/d.png": 4}
        write_images(tmp_path, {f"train/{name}": seed for name, seed in train.items()} | others)
        done = self.feedline("check", ".", "--json")
        assert done.status == 0
        assert names(done.json["duplicates"]) == [["a.png", "a2.bmp"], ["c.png", "c2.png"]]
        assert names(done.json["shared"]) == [["b.png", "b2.png", "b3.png"]]
        assert names(done.json["conflicts"]) == [["c.png", "c2.png"]]
        assert done.json["balance"] == {
            split: {"imbalanced": True, "largest": "cat", "smallest": "dog", "class_counts": counts}
            for split, counts in {"train": {"cat": 4, "dog": 1}, "val": {"cat": 1, "dog": 0}}.items()
        }

    def test_every_unreadable_file_is_listed_and_no_other_row_is_lost(self, tmp_path):
        jpeg = shards.picture(0, "JPEG", (40, 50))
        bad = {0: b"", 1: b"", 17: jpeg[:-300], 31: b"<html>", 32: shards.picture(0)[:60], 69: jpeg[:30]}
        write_images(tmp_path, {f"a/{n:02}.png": bad.get(n, n % 50) for n in range(70)})
        done = self.feedline("check", ".", "--json")
        assert done.status == 1
        assert [each["row"] for each in done.json["unreadable"]] == [*bad]
        assert done.json["unreadable"][0]["error"].startswith("the image is empty")
        rows = [[place["row"] for place in group] for group in done.json["duplicates"]]
        assert rows == [[n, n + 50] for n in range(20) if not {n, n + 50} & {*bad}]
        done = self.feedline("check", ".")
        assert done.status == 1
        assert all(f"{n:02}.png (all row {n})" in done.out for n in bad)

    @pytest.mark.skipif(sys.platform == "win32", reason="links need privileges")
    def test_a_broken_link_is_unreadable(self, tmp_path):
        write_images(tmp_path, {"a/1.png": 1, "b/2.png": 2})
        (tmp_path / "b/gone.jpg").symlink_to("nothing")
        with warnings.catch_warnings(action="ignore"):  # opening warns of it too
            done = self.feedline("check", ".", "--json")
        assert (done.status, names([done.json["unreadable"]])) == (1, [["gone.jpg"]])

    def test_cifar(self, tmp_path):
        records = write_cifar(tmp_path / "data")
        leaked = records["train"][[8]] + np.eye(1, 3073, dtype=np.uint8) * (
            1 if records["train"][8, 0] < 9 else 255
        )
        np.concatenate([records["test"], leaked]).tofile("data/test_batch.bin")
        found = self.feedline("check", "data", "--json").json
        assert found["shared"] == found["conflicts"]
        assert [[(each["split"], each["row"]) for each in group] for group in found["shared"]] == [
            [("train", 8), ("test", 6)]
        ]

    def test_a_split_that_cannot_be_opened_spares_the_others(self, tmp_path):
        write_cifar(tmp_path / "data")["test"].ravel()[:-5].tofile("data/test_batch.bin")
        done = self.feedline("check", "data", "--json", "--html", "out.html")
        assert (done.status, done.json["rows"]) == (1, {"train": 30})
        assert "test_batch.bin" in done.json["unreadable"][0]["error"]
        assert "test_batch.bin" in Page(tmp_path / "out.html").text

    def test_bad_images_and_labels_in_shards(self, tmp_path):
        files = dict(shards.tar_samples(range(6))) | {"0001.png": b"no", "0004.cls": b"cat"}
        shards.write_tar(tmp_path / "0.tar", (files | {"0005.png": files["0000.png"]}).items())
        found = self.feedline("check", "0.tar", "--json").json
        assert names([found["unreadable"]]) == [["0.tar: 0001", "0.tar: 0004"]]
        assert names(found["conflicts"]) == [["0.tar: 0000", "0.tar: 0005"]]

    @pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
    def test_names_stay_text(self, tmp_path):
        odd = '<script>&amp;"[b]\x1b[2J\n\u202e\udce9'
        shown = r'<script>&amp;"[b]\x1b[2J\n\u202e\udce9'
        red = np.full((40, 20, 3), (200, 0, 0), np.uint8)
        write_images(tmp_path / odd, {f"{odd}/{odd}.png": red, "b/2.png": red, f"b/{odd}.jpg": b"<b>"})
        done = self.feedline("check", odd, "--html", "out.html")
        page = Page(tmp_path / "out.html")
        for text in (done.out, page.text):
            assert f"{shown}/{shown}.png" in text
            assert f"b/{shown}.jpg" in text
            assert not {*"\x1b\u202e"} & {*text}
        assert not {"script", "link"} & {tag for tag, _ in page.tags}
        first, _ = (given["src"] for _, given in page.tags if "src" in given)
        thumbnail = Image.open(io.BytesIO(base64.b64decode(first.removeprefix("data:image/jpeg;base64,"))))
        np.testing.assert_allclose(thumbnail, np.full((120, 60, 3), (200, 0, 0)), atol=3)

    def test_a_long_group_shows_the_row_that_conflicts(self, tmp_path):
        write_images(tmp_path, {f"a/{n}.png": 0 for n in range(20)} | {"b/odd.png": 0})
        out = self.feedline("check", ".").out
        assert "odd.png" in out
        assert "and 15 more" in out

    def test_a_bad_name_for_the_page_is_refused_before_the_work(self, tmp_path):
        done = self.feedline("check", write_images(tmp_path, {"a/1.png": 1}), "--html", "a/1.png")
        assert (done.status, done.out) == (1, "")
        assert "must end in .html" in done.err
