"""Datasets as JSON, ours and MindSpore's, and the schema."""

import copy
import json
import random
import warnings
from importlib import resources

import jsonschema
import numpy as np
import pytest
import schema
from ops.catalogue import all_cases
from PIL import Image
from support import ROOT, assert_same, joined, noise, reference, shared

import feedline as fl
from feedline import transforms as T
from feedline.interop.dataset_json import NoSourceError, apply_file

STORED = ROOT / "tests/stored"
VALIDATOR = jsonschema.Draft202012Validator(schema.make_schema())


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The places that the stored documents name."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data/cifar10").mkdir(parents=True)
    for seed, name in enumerate(["test_batch", *(f"data_batch_{n}" for n in range(1, 6))]):
        records = noise(4, 3073, seed=seed)
        records[:, 0] %= 10
        records.tofile(f"data/cifar10/{name}.bin")
    for seed, name in enumerate(["cat/1.jpg", "cat/2.png", "cat/more/3.jpg", "dog/4.jpg", "dog/5.JPG"]):
        path = tmp_path / "data/images" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(noise(20, 20, 3, seed=seed)).save(path)
    return tmp_path


def epoch(dataset):
    return joined(fl.Loader(dataset, 8, seed=2, shuffle=True, workers=0, fuse=False))


def assert_round_trips(dataset):
    text = dataset.to_json()
    VALIDATOR.validate(json.loads(text))
    again = fl.from_json(text)
    assert (again, again.classes, again.columns, again.to_json()) == (
        dataset,
        dataset.classes,
        dataset.columns,
        text,
    )
    assert_same(epoch(again), epoch(dataset))


def written(name):
    fl.write_mindrecord(fl.cifar10("data", "test"), name)
    return name


def parquet(name):
    table = reference("pyarrow").table({"a": [1, 2], "b": ["x", "y"]})
    reference("pyarrow.parquet").write_table(table, name)
    return name


SOURCES = {
    "cifar10": lambda folder: fl.cifar10(folder / "data", "all"),
    "mnist": lambda _: fl.mnist(shared("data/mnist"), "test").select(slice(9)),
    "fashion_mnist": lambda _: fl.fashion_mnist(shared("data/fashion-mnist"), "test").select(slice(9)),
    "image_folder": lambda _: fl.image_folder("data/images", classes=["dog", "cat"]).map(T.RandomCrop(9)),
    "encoded": lambda _: fl.image_folder("data/images", decode=False),
    "decoded again": lambda _: fl.image_folder("data/images").map(T.Decode("L")),
    "image_files": lambda folder: fl.image_files(folder.glob("data/images/dog/*")),
    "mindrecord": lambda folder: fl.mindrecord([folder / written("a.mindrecord")], columns="label"),
    "parquet": lambda _: fl.parquet(parquet("a.parquet"), columns=["b"]),
    "open": lambda _: fl.open("data/images"),
    "open mindrecord": lambda _: fl.open(written("a.mindrecord")),
}


@pytest.mark.parametrize("source", SOURCES)
def test_sources_round_trip(source, folder):
    assert_round_trips(SOURCES[source](folder))


def test_columns_of_every_kind_round_trip():
    columns = {
        "step": np.array([0.1, np.nan, -np.inf, 0], np.float32),
        "op": ["a", "", "é", "\0"],
        "$array": [b"\0", b"", b"a", b"\xff"],
        "rows": [np.arange(n) for n in range(4)],
        "words": np.array([["a", "bb"], ["c", "d"]] * 2),
        "mask": noise(4, 2, 2, 1) > 99,
    }
    assert_round_trips(fl.cifar10("data", "test").with_columns(**columns).map(T.PadEnd([3]), "rows"))


def test_the_stored_example_still_loads():
    text = (STORED / "dataset-1.json").read_text()
    some = fl.cifar10("data").select([5, 0, 3, 1]).with_columns(fold=np.int8([0, 1, 0, 1]), name=[*"abcd"])
    half = some.split([0.5, 0.5], seed=3, stratify="fold")[1].keep(["image", "label"])
    dataset = (
        half.concat(fl.cifar10("data", "test")).cache().map(T.RandomHorizontalFlip(), "image", "flipped")
    )
    assert fl.from_json(text) == dataset
    assert_round_trips(dataset)


def test_rows_in_memory_cannot_be_saved():
    table = fl.from_table(reference("pyarrow").table({"image": ["data/images/dog/4.jpg"]}), image="image")
    for dataset in (fl.from_arrays({"x": [1]}), fl.from_sequence([(1, 2)]), table):
        with pytest.raises(ValueError, match="fl.from_.* not in files"):
            dataset.to_json()


def document(*steps, **source):
    return json.dumps({"feedline": 1, "source": {"from": "cifar10", "path": "data"} | source, "steps": steps})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (document(**{"from": "cifar_10"}), "At source .*mean 'cifar10'"),
        (document(**{"from": "write_mindrecord"}), "no source 'write_mindrecord'"),
        (document(spilt="test"), "At source .*mean 'split'"),
        (document({"step": "Map"}), r"At steps\[0\] .*mean 'map'"),
        (document({"step": "keep", "column": "label"}), "mean 'columns'"),
        (
            document({"step": "map", "operations": [{"op": "Padd"}]}),
            r"At steps\[0\].operations\[0\] .*mean 'Pad'",
        ),
        (document({"step": "split", "fractions": [1], "part": "0"}), "whole number"),
        ('{"source": {"from": "cifar10", "path": "data"}, "step": []}', "mean 'steps'"),
    ],
)
def test_the_loader_and_the_schema_both_refuse(text, message):
    with pytest.raises(fl.DataError, match=message):
        fl.from_json(text)
    assert not VALIDATOR.is_valid(json.loads(text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (document({"step": "select", "indices": [99]}), r"steps\[0\] .*no row 99"),
        (document({"step": "split", "fractions": [0.5, 0.5], "part": -1}), "part must be from 0 to 1"),
        (
            document({"step": "map", "operations": {"op": "RandomCrop", "size": 99}}),
            r"steps\[0\] .*too small",
        ),
        (
            document({"step": "map", "operations": {"op": "Plugin", "lib_path": "a", "func_name": "b"}}),
            "allow_pl",
        ),
        pytest.param(document(*[{"step": "keep", "columns": "label"}] * 2001), "limit of 2,000", id="long"),
        (T.ToTensor().to_json(), "T.from_json"),
    ],
)
def test_what_only_loading_can_find(text, message):
    with pytest.raises(fl.DataError, match=message):
        fl.from_json(text)


def test_missing_data_is_still_a_missing_file():
    with pytest.raises(FileNotFoundError, match="elsewhere"):
        fl.from_json(document(path="elsewhere"))


def test_a_pipeline_file_holds_a_transform_a_list_or_a_dataset(folder):
    file, other = folder / "steps.json", fl.from_arrays({"image": noise(2, 5, 5, 3)})
    saved = fl.cifar10("data").map(T.Pad(1))
    for text in (T.Pad(1).to_json(), '[{"op": "Pad", "padding": 1}]', saved.to_json()):
        file.write_text(text, "utf-16")
        assert apply_file(other, file).columns["image"].shape == (7, 7, 3)
    assert apply_file(None, file) == saved
    file.write_text(T.Pad(1).to_json())
    with pytest.raises(NoSourceError, match="steps.json"):
        apply_file(None, file)


def test_the_shipped_schema_is_current():
    shipped = json.loads((resources.files("feedline") / "schema.json").read_text())
    assert shipped == VALIDATOR.schema, "Run: python tests/schema.py"
    VALIDATOR.check_schema(shipped)


def test_the_schema_takes_every_transform():
    for case in all_cases():
        VALIDATOR.validate(json.loads(case.op.to_json()))
    VALIDATOR.validate(json.loads((STORED / "transform-1.json").read_text()))


@pytest.mark.parametrize(
    "step",
    [
        {"op": "Padd"},
        {"op": "Pad"},
        {"op": "Pad", "padding": -1},
        {"op": "ToTensor", "x": 1},
        {"feedline": 2},
        3,
    ],
)
def test_the_schema_looks_inside_containers(step):
    assert not VALIDATOR.is_valid([{"op": "RandomApply", "transforms": [step]}])


def mindspore(name):
    return (STORED / f"mindspore/pipeline-{name}.json").read_text()


def test_mindspores_cifar_pipeline():
    with pytest.warns(
        match="sampler, Batch.*Loader.dataset, shuffle=True, batch_size=32, last='drop'"
    ) as caught:
        dataset = fl.from_json(mindspore("cifar10"))
    assert caught[0].filename == __file__
    normalize = T.Normalize((0.4914, 0.4822, 0.4465), (0.247, 0.243, 0.261))
    steps = [T.RandomCrop(32, 4), T.RandomHorizontalFlip(), T.Rescale(1 / 255, 0), normalize, T.HWC2CHW()]
    assert dataset == fl.cifar10("data/cifar10").map(steps).map(T.TypeCast("int32"), "label")
    with pytest.warns(match="Only the steps for 'image'.*'label'"):
        assert T.from_json(mindspore("cifar10")) == T.Compose(steps)


def test_mindspores_image_folder_pipeline_keeps_to_its_files():
    with pytest.warns(match="sampler, Shuffle, Batch, Repeat.*rank=0, world_size=2, batch_size=2"):
        dataset = fl.from_json(mindspore("imagefolder"))
    normalize = T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    steps = [T.Decode(), T.Resize(256), T.RandomResizedCrop(224), T.CenterCrop(200), T.ToTensor(), normalize]
    files = fl.image_folder("data/images", decode=False).select([0, 3])
    assert dataset == files.map(steps).map(T.OneHot(2, 0.1), "label")
    assert_round_trips(dataset)


def test_mindspores_python_operations_give_pillows_pixels():
    with pytest.warns(match="Batch"):
        sample = fl.from_json(mindspore("python-ops"))[0]
    with Image.open(sample["path"]) as image:
        expected = np.asarray(image.convert("L").resize((16, 16), Image.Resampling.BILINEAR))
    np.testing.assert_allclose(sample["image"] * 255, [expected] * 3, atol=1.001)  # Resize's own tolerance


def test_mindspore_saves_no_mindrecord_files_but_the_steps_carry_over(folder):
    with pytest.raises(fl.DataError, match="MindDataDataset.*files were not saved.*fl.mindrecord"):
        fl.from_json(mindspore("minddataset"))
    assert T.from_json(mindspore("minddataset")) == T.Compose([T.PadEnd([8], 0)])
    with pytest.warns(match="batch_size=4"):
        dataset = apply_file(fl.from_arrays({"v_i32": [[1]]}), STORED / "mindspore/pipeline-minddataset.json")
    assert dataset.columns["v_i32"].shape == (8,)


def tree(*nodes, **sampler):
    sampler = {"sampler_name": "SequentialSampler", "num_samples": 0, "start_index": 0} | sampler
    root = {
        "op_type": "Cifar10Dataset",
        "dataset_dir": "data",
        "usage": "all",
        "sampler": sampler,
        "children": [],
    }
    for kind, keys in nodes:
        root = {"op_type": kind, "children": [root], **keys}
    return json.dumps(root)


def test_mindspores_nodes_that_choose_rows_and_columns():
    renaming = {
        "operations": [{"tensor_op_name": "Duplicate"}],
        "input_columns": [],
        "output_columns": ["a", "b"],
    }
    nodes = ("Skip", {"count": 1}), ("Take", {"count": 2}), ("Map", renaming)
    dataset = fl.from_json(tree(*nodes, start_index=2, num_samples=9))
    assert list(dataset.columns) == ["label", "a", "b"]
    assert_same(dataset.arrays()["b"], fl.cifar10("data").arrays()["image"][3:5])
    assert list(fl.from_json(tree(("Project", {"columns": ["label"]}))).columns) == ["label"]


def test_mindspores_mnist():
    root = json.loads(tree()) | {
        "op_type": "MnistDataset",
        "dataset_dir": str(shared("data/mnist")),
        "usage": "test",
    }
    assert fl.from_json(json.dumps(root)) == fl.mnist(shared("data/mnist"), "test")


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (tree(sampler_name="PKSampler"), "PKSampler"),
        (tree(sampler_name="RandomSampler", num_samples=5), "num_samples"),
        (tree(("Filter", {})), "Filter"),
        (tree(("Shuffle", {}), ("Take", {"count": 1})), "Take after its Shuffle"),
        (tree(("Batch", {"batch_size": 2, "per_batch_map": "pyfunc"})), "per_batch_map"),
        (tree(("Batch", {"batch_size": 2}), ("Map", {})), "Map after Batch"),
        (tree(("Zip", {"children": [{}, {}]})), "Zip"),
        (tree().replace("Cifar10", "Coco"), "CocoDataset"),
    ],
)
def test_what_cannot_carry_over_is_named(text, named):
    with pytest.raises(fl.DataError, match=f"{named}.*cannot carry over"):
        fl.from_json(text)


def mutated(node, chance):
    """The tree with one value replaced or removed."""
    node = copy.deepcopy(node)
    places, level = [], [node]
    while level:
        places += (
            found := [(n, key) for n in level for key in (n if isinstance(n, dict) else range(len(n)))]
        )
        level = [n[key] for n, key in found if isinstance(n[key], dict | list)]
    holder, key = chance.choice(places)
    donor, donated = chance.choice(places)
    odd = [None, True, -1, 0, 1.5, 10**30, 1e308, float("nan"), "", "x", "\0", [], {}, [[]], [None], [1, "a"]]
    holder[key] = chance.choice([*odd, *[copy.deepcopy(donor[donated])] * 4])
    if chance.random() < 0.15:
        del holder[key]
    return node


def test_damaged_documents_give_only_clear_errors():
    ours = (
        (STORED / "transform-1.json")
        .read_text()
        .replace('"shift", "registered": true, "by"', '"Pad", "padding"')
    )
    operations = json.loads((STORED / "mindspore/operations.json").read_text()).values()
    transforms = [json.loads(ours)] * 30 + [*operations]
    datasets = [
        json.loads(path.read_text()) for path in [STORED / "dataset-1.json", *STORED.glob("mindspore/pipe*")]
    ]
    chance, loaded = random.Random(0), 0
    for load, documents, rounds in ((T.from_json, transforms, 25), (fl.from_json, datasets, 120)):
        for original in documents * rounds:
            try:
                with warnings.catch_warnings(action="ignore", category=UserWarning):
                    load(json.dumps(mutated(original, chance)))
                loaded += 1
            except (fl.DataError, FileNotFoundError):
                pass
    assert loaded > 100
