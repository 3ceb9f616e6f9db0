"""Every Python example in the manual runs, and every link between its pages leads somewhere."""

import re
import types

import numpy as np
import pytest
from PIL import Image
from support import ROOT, noise, reference, write_scenes
from support.annotated import write_coco, write_yolo

import feedline as fl
from feedline.tools.demo_data import draw_shapes

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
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
    draw_shapes(tmp_path / "data", rows_a_file=100)
    write_photos(tmp_path / "photos")
    write_scenes(tmp_path / "scenes")
    write_coco(tmp_path / "coco")
    write_yolo(tmp_path / "dataset")
    write_captioned(tmp_path / "captioned")
    if page.name == "other-formats.md":
        write_other_formats(tmp_path)
    monkeypatch.chdir(tmp_path)
    script = types.ModuleType(f"manual_{page.stem}")
    vars(script).update(fl=fl, T=fl.transforms, np=np)
    for example in EXAMPLE.finditer(text):
        lines_above = "\n" * text.count(
            "\n", 0, example.start(1)
        )  # so that a traceback names the page's line
        exec(compile(lines_above + example[1], page, "exec"), vars(script))
        printed = capsys.readouterr().out
        assert example[2] in (None, printed)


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
