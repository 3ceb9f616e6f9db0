"""Every Python example in the manual and the docstrings runs, and every link between pages leads somewhere."""

import doctest
import enum
import inspect
import re
import runpy
import types

import numpy as np
import pytest
from PIL import Image
from support import ROOT, noise, reference, write_scenes
from support.annotated import write_coco, write_yolo

import feedline as fl
from feedline.ops.geometric import Geometric
from feedline.ops.image import Erasing
from feedline.ops.mosaic import MixGroupOp
from feedline.ops.pixel_ops import PixelOp
from feedline.tools.demo_data import draw_shapes

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```$(?:\n\n```text\n(.*?)^```$)?", re.MULTILINE | re.DOTALL)
"""Some code, and what it prints if the page shows that."""
OPTIONAL = (
    "albumentations",
    "datasets",
    "torchvision",
    "torch",
    "jax",
    "h5py",
    "lightning",
    "lmdb",
    "pydicom",
    "pyarrow",
    "ray",
    "timm",
)


def write_photos(folder):
    for label, name in enumerate(["cat", "dog", "fox"]):
        (folder / name).mkdir(parents=True)
        for number in range(8):
            blots = Image.fromarray(noise(6, 8, 3, seed=8 * label + number))
            blots.resize((301 + 7 * number, 277 - 5 * number)).save(folder / name / f"{number}.jpg")


def write_captioned(folder):
    folder.mkdir()
    for number, caption in enumerate(["a photo of a cat", "a photo of a dog in snow"]):
        Image.fromarray(noise(60, 80, 3)).save(folder / f"{number}.jpg")
        (folder / f"{number}.txt").write_text(caption)


def write_inputs(folder):
    draw_shapes(folder / "data", rows_a_file=100)
    write_photos(folder / "photos")
    write_scenes(folder / "scenes")
    write_coco(folder / "coco")
    write_yolo(folder / "dataset")
    write_captioned(folder / "captioned")


def write_other_formats(folder):
    import h5py
    import lmdb
    import pydicom

    (folder / "scans").mkdir()
    scan = pydicom.Dataset()
    scan.SOPClassUID = pydicom.uid.CTImageStorage
    scan.set_pixel_data(noise(6, 8).astype(np.uint16), "MONOCHROME2", 12)
    scan.save_as(folder / "scans/0.dcm", enforce_file_format=True)
    with h5py.File(folder / "train.h5", "w") as file:
        file["images"], file["labels"] = noise(4, 32, 32, 3), np.arange(4)
    with lmdb.open(str(folder / "train.lmdb")) as database, database.begin(write=True) as transaction:
        transaction.put(b"0", (folder / "photos/cat/0.jpg").read_bytes())


@pytest.mark.parametrize(
    "page", [each for each in PAGES if EXAMPLE.search(each.read_text())], ids=lambda p: p.name
)
def test_examples_run(page, tmp_path, monkeypatch, capsys):
    text = page.read_text()
    for module in OPTIONAL:
        if re.search(
            rf'(import|from) (feedline\.)?{module}\b|="{module}"[,)]',
            "".join(code for code, _ in EXAMPLE.findall(text)),
        ):
            reference(module)
    write_inputs(tmp_path)
    if page.name == "other-formats.md":
        write_other_formats(tmp_path)
    monkeypatch.chdir(tmp_path)
    script = types.ModuleType(f"manual_{page.stem}")
    for example in EXAMPLE.finditer(text):
        lines_above = "\n" * text.count(
            "\n", 0, example.start(1)
        )  # so that a traceback names the page's line
        exec(compile(lines_above + example[1], page, "exec"), vars(script))
        printed = capsys.readouterr().out
        assert example[2] in (None, printed)


def list_public_callables():
    modules = fl, fl.transforms, fl.samplers, fl.targets, fl.collate
    named = [getattr(module, name) for module in modules for name in getattr(module, "__all__", ())] + [
        fl.open
    ]
    methods = [
        value
        for owner in (fl.Dataset, fl.Loader, fl.Draws)
        for name, value in vars(owner).items()
        if name[0] != "_"
    ]
    return [value for value in named + methods if callable(value)]


def test_examples_in_docstrings_run(tmp_path, monkeypatch):
    write_inputs(tmp_path)
    monkeypatch.chdir(tmp_path)
    runner, parser = doctest.DocTestRunner(), doctest.DocTestParser()
    for value in list_public_callables():
        runner.run(parser.get_doctest(inspect.getdoc(value), {}, value.__name__, None, None))
    assert runner.failures == 0
    assert runner.tries > 50


def test_every_argument_is_described():
    for value in list_public_callables():
        is_class = isinstance(value, type)
        if value is fl.Dataset or (is_class and issubclass(value, Exception | enum.Enum)):
            continue
        for name in inspect.signature(value).parameters.keys() - {"self"}:
            assert re.search(rf"^ +\**{name}:", inspect.getdoc(value), re.MULTILINE), (value, name)


def test_the_gallery_is_what_its_script_draws_and_has_every_image_transform(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs")
    script = runpy.run_path(str(ROOT / "docs/gallery.py"))
    script["main"](tmp_path)
    assert (tmp_path / "gallery.md").read_text() == (ROOT / "docs/gallery.md").read_text()
    shown = {type(step) for steps in script["SECTIONS"].values() for step in steps}
    kinds = Erasing, Geometric, MixGroupOp, PixelOp
    wanted = {
        value for value in list_public_callables() if isinstance(value, type) and issubclass(value, kinds)
    }
    assert wanted - shown == {fl.transforms.BatchChoice}  # which only chooses among others


def without_examples(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)$", without_examples(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", without_examples(page))
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target)
