import contextlib
import json
import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import feedline as fl

CLEAN = "id,label\n2.jpg,dog\n0.jpg,café\n1.PNG,dog\n"
FILES = ["2.jpg", "0.jpg", "1.PNG"]


@pytest.fixture
def read(tmp_path):
    def read(table, files=FILES, **options):
        for name in files:
            (tmp_path / "train" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "train" / name).touch()
        path = tmp_path / "train/labels.csv"
        path.write_bytes(table.encode() if isinstance(table, str) else table)
        dataset = fl.image_folder(tmp_path / "train", labels=path, decode=False, **options)
        data = dataset.keep(["path", "label"]).arrays()
        names = [Path(each).relative_to(tmp_path / "train").as_posix() for each in data["path"]]
        return names, data["label"].tolist(), dataset.classes

    return read


SAVED = {
    "clean": CLEAN,
    "BOM and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "Windows": CLEAN.replace(",", ";"),
    "Unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "Macintosh": CLEAN.replace("\n", "\r"),
    "spaces": CLEAN.replace(",", " "),
    "sep line": "sep=|\n" + CLEAN.replace(",", "|"),
    "titles": "My labels,\nExported on, 3 May\n,\n" + CLEAN + ",\n\n",
    "no headings": CLEAN.partition("\n")[2],
    "title and no headings": CLEAN.replace("id,label", "Pets"),
    "other headings": CLEAN.replace("id,label", "Datei,Tier"),
    "quotes and padding": ' "ID" , "Label",,\n "2.jpg", dog ,,\n0.jpg ,"café"\n1.PNG,dog',
    "no extensions": "id,breed\n2,dog\n0,café\n1,dog",
    "numbers reformatted": "id,breed\n2.0,dog\n000,café\n1.00,dog",
    "another case": CLEAN.replace("jpg", "JPG").replace("PNG", "png"),
    "paths": "path,label\n./2.jpg,dog\ntrain/0.jpg,café\nC:\\data\\train\\1.PNG,dog",
    "label first": "class,file name\ndog,2\ncafé,0\ndog,1",
    "pandas' index": ",id,kind\n0,2,dog\n1,0,café\n2,1,dog",
    "more columns": "id,image_id,fold,label\n0,2,1,dog\n1,0,0,café\n2,1,0,dog",
    "label and its name": "id,label,label_name\n2,dog,Hund\n0,café,Café\n1,dog,Hund",
    "fixed width": CLEAN.replace("0.jpg", "0.jpg\0"),
    "two joined": CLEAN.replace("1.PNG", "id,label\n1.PNG"),
}


@pytest.mark.parametrize("how", SAVED)
def test_however_it_was_saved(read, how):
    assert read(SAVED[how]) == (FILES, [1, 0, 1], ["café", "dog"])


def test_numbers_are_labels_as_they_stand(read):
    assert read("2,10\n0,2.0\n1,1E+00") == (FILES, [10, 2, 1], [*map(str, range(11))])
    assert read("label,id\n0,2\n1,0\n2,1")[:2] == (FILES, [0, 1, 2])
    assert read("2,2\n0,0\n1,2", classes=["a", "b", "c"])[1] == [2, 0, 2]
    assert read("2,10\n0,2\n1,2", classes=["1", "10", "2"])[1] == [1, 2, 2]


def test_classes_decide_the_labels(read):
    assert read(CLEAN, classes=["ant", "Dog", "cafe\u0301"])[1] == [1, 2, 1]
    assert read("2,a\n0,A\n1,7")[1:] == ([2, 1, 0], ["7", "A", "a"])
    with pytest.raises(fl.DataError, match="line 3 has the label 'café', which is not in classes"):
        read(CLEAN, classes=["dog"])


def test_an_accent_is_the_same_in_either_form(read):
    assert read("2,é\n0,e\u0301\n1,x")[1:] == ([1, 1, 0], ["x", "é"])


def test_a_heading_is_not_taken_for_an_image(read):
    assert read("image,label\nimage,a\nb,c", ["image.jpg", "b.jpg"]) == (
        ["image.jpg", "b.jpg"],
        [0, 1],
        ["a", "c"],
    )


def test_images_at_any_depth(read):
    files = ["test/a.jpg", "train/a.jpg", "train/x/b.1.jpg"]
    assert read("b.1,p\ntrain/a,q\ntest\\a.jpg,p", files)[0] == files[::-1]
    with pytest.raises(fl.DataError, match="line 2 names 'a', which could be 'test.a.jpg', 'train.a.jpg'"):
        read("b.1,p\na,q", files)


def test_unlisted_images_are_no_rows(read):
    assert read("id,label\n1,dog")[0] == ["1.PNG"]


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (CLEAN + "9.jpg,dog", "9.jpg: line 5 names it, but it is not an image"),
        ("id,label\nlost,cow\n2,dog", "lost: line 2 names it"),
        ("lost.jpg,cow\n2.jpg,dog", "lost.jpg: line 1 names it"),
        ("lost,dog\n2,dog", "lost: line 1 names it"),
        (CLEAN + "test/2.jpg,dog", "test/2.jpg: line 5 names it"),
        (CLEAN.replace("café", ""), "line 3 has no label"),
        (CLEAN.replace("café", "#N/A"), "line 3 has no label"),
        (CLEAN.replace("café", "dog, big"), "line 3 has 3 cells"),
        (CLEAN.replace("café", '"café'), "stray quote"),
        (CLEAN.replace("café", "Dog"), "line 3 has the label 'Dog', and line 2 has 'dog'"),
        ("2,0\n0,1\n1,0.5", "line 3 has the label '0.5' among numbers"),
        ("2,0\n0,1\n1,-1", "'-1' among numbers"),
        ("2,0\n0,1\n1,unsure", "'unsure' among numbers"),
        ("id,healthy,rust\n2.jpg,0,1", r"a column for each class.*label=\['healthy', 'rust'\]"),
        ("file,class,label_id\n2.jpg,dog,17", "not clear which column"),
        ("id,scan,label\n0,2,dog\n1,0,cat\n2,1,dog", "columns 'id', 'scan' each name images"),
        ("id\n2.jpg", "no column of labels"),
        (b"PK\x03\x04", "Save the sheet as CSV"),
        (b"", "empty"),
    ],
)
def test_mistakes_name_the_line_and_the_cause(read, table, cause):
    with pytest.raises(fl.DataError, match=f"labels.csv: .*{cause}"):
        read(table)


def test_damage_is_only_ever_a_data_error(read):
    random = np.random.default_rng(0)
    for table in SAVED.values():
        for _ in range(15):
            damaged = bytearray(table.encode() if isinstance(table, str) else table)
            for place in random.integers(len(damaged), size=3):
                damaged[place] = random.choice(list(b',;"\n\r\0\xff\xed /.e09'))
            with contextlib.suppress(fl.DataError), warnings.catch_warnings(action="ignore"):
                names, labels, classes = read(bytes(damaged))
                assert set(names) <= set(FILES)
                assert max(labels) < len(classes)


@pytest.mark.parametrize("headings", ["file,x,y,kind", "file,X,Y,kind"])
def test_a_coordinate_is_no_label(read, headings):
    with pytest.raises(fl.DataError, match=r"not clear.*fl.from_table\(.*image='file', label='kind', root="):
        read(f"{headings}\n2.jpg,10,37,cat\n0.jpg,14,52,dog\n1.PNG,1,5,dog")


def test_y_is_a_label_where_it_is_no_coordinate(read):
    assert read("x,y,fold\n2.jpg,1,0\n0.jpg,0,1\n1.PNG,1,2")[1] == [1, 0, 1]
    assert read("file,x,y,class\n2.jpg,1,2,b\n0.jpg,3,4,a\n1.PNG,5,6,b")[1] == [1, 0, 1]


@pytest.mark.parametrize("cell", ["n01 {} 2 300 400 ", "0.9 {} 2 30 40 0.8 1 2 3 4", "{} 2 3.5 4"])
def test_a_box_is_no_label(read, cell):
    with pytest.raises(fl.DataError, match="line 2 .* holds a box.*from_table"):
        read("ImageId,PredictionString\n" + "\n".join(f"{row},{cell.format(row)}" for row in range(3)))


@pytest.mark.parametrize("names", [["A320", "Cessna 172", "A320"], ["Cessna 172", "DC 3 C", "A320"]])
def test_a_label_is_the_rest_of_its_line(read, names):
    _, labels, classes = read("".join(f"{file} {name}\n" for file, name in zip(FILES, names, strict=True)))
    assert [classes[label] for label in labels] == names


@pytest.mark.parametrize("table", ["soup/21\nhot dog/11\n", "path\r\ntrain/soup/21.jpg\r\n11.jpg"])
def test_a_bare_list_is_labelled_by_its_folders(read, table):
    files = ["soup/21.jpg", "hot dog/11.jpg", "pie/5.jpg"]
    assert read(table, files) == (files[:2], [2, 0], ["hot dog", "pie", "soup"])


def test_json_lines_and_parquet(read, tmp_path):
    rows = [{"n": 0.5, "file_name": name, "label": label} for name, label in zip(FILES, "bab", strict=True)]
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "table")
    for table in "\n".join(map(json.dumps, rows)), (tmp_path / "table").read_bytes():
        assert read(table) == (FILES, [1, 0, 1], ["a", "b"])


def test_places365s_paths_begin_with_a_slash(read):
    files = ["a/alley/1.jpg", "b/bar/1.jpg"]
    assert read("/a/alley/1.jpg 1\n/b/bar/1.jpg 0", files)[:2] == (files, [1, 0])
