import contextlib
import json
import pickle
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet
from support import reference

import feedline as fl

FILES = ["images/007.png", "images/10.jpg", "images/2.png"]
COLUMNS = {"id": ["007", "10", "2"], "kind": ["dog", "café", "dog"], "age": [1.5, None, 3.0]}
CLEAN = "id,kind,age\n007,dog,1.5\n10,café,\n2,dog,3\n"
LINES = "\n".join(json.dumps(row) for row in pa.table(COLUMNS).to_pylist())


def put(*names):
    for shade, name in enumerate(names):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (5, 3), shade).save(name)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    put(*FILES)


def saved(content, name="table.csv"):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def values(dataset, name):
    return [np.asarray(each).tolist() for each in dataset.keep(name).arrays()[name]]


def check(dataset, age="age"):
    assert values(dataset, "path") == FILES
    assert (values(dataset, "label"), dataset.classes) == ([1, 0, 1], ["café", "dog"])
    np.testing.assert_array_equal(values(dataset, age), [1.5, np.nan, 3])


SAVED = {
    "clean": CLEAN,
    "BOM and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "Windows": CLEAN.replace(",", ";"),
    "Unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "spaces": CLEAN.replace(",\n", ",NA \n").replace(",", "   "),
    "titles and empty rows": "My pets\n\n" + CLEAN.replace("\n10", "\n,,\n10") + "\n\n",
    "padded": CLEAN.replace("dog", ' "dog" ').replace("id,kind", "ID , Kind"),
    "short rows": CLEAN.replace(",\n", "\n"),
    "two joined": CLEAN.replace("\n2,", "\nid,kind,age\n2,"),
    "paths": CLEAN.replace("007", "007.png").replace("10", "10.jpg").replace("\n2", "\n2.png"),
    "JSON Lines": LINES,
    "JSON Lines with NaN and two types": LINES.replace("null", "NaN").replace('"10"', "10"),
    "JSON Lines from PowerShell": (LINES.replace("\n", "\r\n\r\n")).encode("utf-16"),
}


@pytest.mark.parametrize("how", SAVED)
@pytest.mark.parametrize("keys", [("id", "kind"), (0, 1)])
def test_however_it_was_saved(how, keys):
    check(fl.from_table(saved(SAVED[how]), image=keys[0], label=keys[1], root="images"))


@pytest.mark.parametrize("separator", [",", "\t", "  "])
def test_no_headings(separator):
    text = CLEAN.partition("\n")[2].replace(",\n", ",nan\n").replace(",", separator)
    check(fl.from_table(saved(text, "images/list.txt"), image=0, label=1), "column_2")


@pytest.mark.parametrize("kind", ["dict", "arrow", "parquet", "pandas", "pandas' own types", "polars"])
def test_frames(kind):
    table = pa.table(COLUMNS) if kind in ("arrow", "parquet") else COLUMNS
    if kind == "parquet":
        parquet.write_table(table, "table.bin", row_group_size=2)
        table = "table.bin"
    elif kind == "pandas' own types":  # which has lost the zeros of 007
        table = reference("pandas").read_csv(saved(CLEAN), index_col="id", dtype={"kind": "category"})
    elif kind in ("pandas", "polars"):
        table = reference(kind).DataFrame(COLUMNS)
    dataset = fl.from_table(table, image="id", label="kind", root="images")
    check(pickle.loads(pickle.dumps(dataset)))
    assert dataset[2]["image"].tolist() == np.full((3, 5, 3), 2).tolist()


def test_a_count_line_and_a_heading_one_name_short():
    text = "3\n5_o_Clock Bald Young \n007.png -1  1  1\n10.jpg  1 -1 -1\n2.png -1 -1  1\n"
    assert values(fl.from_table(saved(text), image=0, root="images"), "Bald") == [1, -1, -1]
    both = fl.from_table("table.csv", image=0, root="images", label=["Young", "Bald"])
    assert (values(both, "label"), both.classes) == ([[1, 1], [0, 0], [1, 0]], ["Young", "Bald"])


@pytest.mark.parametrize(
    "tags", [["b a", None, "b"], ["b; a", "", "b"], ["['b', 'a']", "[]", "['b']"], [["b", "a"], None, ["b"]]]
)
def test_tags_are_multi_hot(tags):
    dataset = fl.from_table({"file": [*map(Path, FILES)], "tags": tags}, image="file", label=["tags"])
    assert (values(dataset, "label"), dataset.classes) == ([[1, 1], [0, 0], [0, 1]], ["a", "b"])
    assert dataset.columns["label"] == fl.Spec(np.float32, (2,))


def test_a_null_costs_no_row():
    sides = {
        "text": ["a", None, "c"],
        "count": [1, None, 3],
        "error": [None] * 3,
        "boxes": [{"sides": [[1, 2]]}, None, {"sides": [[3, None]]}],
        "vector": np.arange(6).reshape(3, 2),
        "path": ["x", "y", "z"],
    }
    dataset = fl.from_table({"file": FILES, **sides}, image="file")
    (batch,) = fl.Loader(dataset.keep([*sides.keys() - {"boxes"}, "table.path"]), 3, workers=0)
    assert (batch["text"], batch["error"], batch["table.path"]) == (["a", "", "c"], [""] * 3, sides["path"])
    np.testing.assert_array_equal(batch["count"], [1, np.nan, 3])
    np.testing.assert_array_equal(batch["vector"], sides["vector"])
    np.testing.assert_array_equal(dataset[2]["boxes.sides"], [[3, np.nan]])


def test_text_keeps_what_a_number_would_lose():
    text = f'id,zip,n,ok,note\n007,01,+1,True,"a, ""b""\nc"\n10,2,-2,false,NA\n2,{"9" * 20},3,TRUE,'
    dataset = fl.from_table(saved(text), image="id")
    found = [values(dataset, name) for name in ("zip", "n", "ok", "note")]
    assert found == [["01", "2", "9" * 20], [1, -2, 3], [True, False, True], ['a, "b"\nc', "NA", ""]]


def test_a_decimal_comma_is_not_guessed():
    with pytest.warns(UserWarning, match="'age' stays text"):
        assert values(fl.from_table(saved("id;age\n2;1,234\n10;3"), image="id"), "age") == ["1,234", "3"]


def test_masks_lie_below_root(tmp_path, monkeypatch):
    put("masks/b.png", "masks/a.png")
    saved("image,mask\nimages/2.png,masks/a.png\nimages/007.png,masks\\b.png")
    monkeypatch.chdir("images")
    dataset = fl.from_table(tmp_path / "table.csv", image="image").with_targets(mask=fl.targets.Mask())
    assert [np.unique(row["mask"]).tolist() for row in dataset] == [[1], [0]]


def test_json_and_the_cache_follow_the_file():
    dataset = fl.from_table(saved(CLEAN), image="id", label=1, root=Path("images"))
    assert fl.from_json(dataset.to_json()) == dataset
    check(dataset.cache("cache"))
    changed = fl.from_table(saved(CLEAN.replace("1.5", "2.5")), image="id", label=1, root="images")
    assert values(changed.cache("cache"), "age")[0] == 2.5
    with pytest.raises(ValueError, match="in memory cannot be saved as JSON"):
        fl.from_table(COLUMNS, image="id").to_json()


@pytest.mark.parametrize("repeats", [1, 100])
def test_a_missing_image_stops_opening_unless_it_is_skipped(repeats):
    table = {
        "file": [*FILES * repeats, "images/lost.png"],
        "kind": [*"bcb" * repeats, "a"],
        "n": range(3 * repeats + 1),
    }
    with pytest.raises(fl.DataError, match='lost.png.*missing="skip"'):
        fl.from_table(table, image=0)
    for label, first in ("kind", 1), (["kind"], [0, 1, 0]):
        dataset = fl.from_table(table, image=0, label=label, missing="skip")
        assert (values(dataset, "n"), values(dataset, "label")[0]) == ([*range(3 * repeats)], first)


@pytest.mark.parametrize(
    ("names", "encoding"),
    [(["кот", "пёс"], "cp1251"), (["いぬ", "ねこ"], "shift_jis"), (["café", "thé"], "mac_roman")],
)
def test_a_code_page_must_be_named(names, encoding):
    saved("id,label\r\n007,{}\r\n10,{}\r\n".format(*names).encode(encoding))
    for read in partial(fl.open, "."), partial(fl.from_table, "table.csv", image="id", label="label"):
        with pytest.raises(fl.DataError, match="table.csv: line 2 is not UTF-8.*encoding="):
            read()
        assert fl.from_json(read(encoding=encoding).to_json()).classes == names
    with pytest.raises(ValueError, match="encoding must name"):
        fl.open(".", encoding="base64")


def test_points_that_may_mark_thousands_are_not_taken_for_decimals():
    with pytest.warns(UserWarning, match="'n' stays text"):
        dataset = fl.from_table(saved("id;n;x\n2;1.200;0.125\n10;3;1.5"), image="id")
    assert (values(dataset, "n"), values(dataset, "x")) == (["1.200", "3"], [0.125, 1.5])


@pytest.mark.parametrize(
    ("table", "options", "cause"),
    [
        (CLEAN, {"label": "kinds"}, "no column 'kinds'. Did you mean 'kind'"),
        (CLEAN, {"label": 3}, "no column 3"),
        (CLEAN, {"image": 1}, "column 1 names no image"),
        (CLEAN, {"label": "age"}, "line 3 has no label"),
        (CLEAN.replace(",\n", ",2\n"), {"label": "age"}, "'1.5' among numbers.*leave label= out"),
        (CLEAN, {"label": ["kind", "age"]}, "0 and 1.*'kind' has 'dog'"),
        (CLEAN, {"label": "kind", "classes": ["dog"]}, "line 3 .* not in classes"),
        (CLEAN + "\n9,dog,1", {}, "9: line 6 names it, but it is not an image"),
        ("8,cow\n2,dog", {"image": 0}, "8: line 1 names it"),
        (CLEAN + ",dog,1", {}, "line 5 names no image"),
        (CLEAN.replace("café", "a, b").replace(",\n", ",1\n"), {}, "line 3 has 4 cells"),
        (CLEAN.replace("1.5", '"1.5'), {}, "line 2 .*stray quote"),
        ("id,kind\n", {}, "no rows"),
        (LINES + '\n{"id": 3,}', {}, "line 4 is not one JSON object"),
        (f"[{LINES}]", {}, "JSON array"),
        (b"PAR1 and no more", {}, "not Parquet"),
    ],
)
def test_mistakes_name_the_place_and_the_cause(table, options, cause):
    with pytest.raises(fl.DataError, match=f"table.csv: .*{cause}"):
        fl.from_table(saved(table), **{"image": "id", "root": "images", **options})


def test_damage_is_only_ever_a_data_error():
    random = np.random.default_rng(0)
    for table in SAVED.values():
        for image in ["id", 0] * 5:
            damaged = bytearray(table.encode() if isinstance(table, str) else table)
            for place in random.integers(len(damaged), size=2):
                damaged[place] = random.choice(list(b',;"\n\r\0\xff\xed /.e09{['))
            with contextlib.suppress(fl.DataError), warnings.catch_warnings(action="ignore"):
                assert {*values(fl.from_table(saved(bytes(damaged)), image=image), "path")} <= {*FILES}


@pytest.mark.parametrize("comment", ["# exported", "// exported\n\n##"])
def test_a_comment_above_json_lines_gets_the_blame(comment):
    Path("table.jsonl").write_text(f"{comment}\n{LINES}")
    with pytest.raises(fl.DataError, match="line 1 is not one JSON object.*remove it"):
        fl.from_table("table.jsonl", image="id")
