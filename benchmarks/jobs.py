"""Everyday jobs beside what a user would write without feedline, in CPU time for each row.

    python benchmarks/jobs.py DATA [NAME ...] [--rounds N] [--cache FOLDER]

DATA is as for run.py. The peers run in this process on one thread, so they pay nothing for workers.
"""

import argparse
import contextlib
import io
import os
import shutil
import statistics
import tempfile
import time
import warnings
from pathlib import Path

os.environ |= {"FEEDLINE_BACKGROUND_COMPILE": "0", "HF_HUB_OFFLINE": "1", "TOKENIZERS_PARALLELISM": "false"}

import inputs
import numpy as np
import torch
from PIL import Image
from recipes import jpegs
from torchvision.io import decode_image
from torchvision.transforms import v2

import feedline as fl
from feedline import transforms as T

BATCH = 16
warnings.simplefilter("ignore")


def epoch(dataset, *, is_first=False, **options):
    """Return a function that runs an epoch and returns its rows. A first epoch has a new seek index each time."""
    loader = fl.Loader(dataset, BATCH, **options)

    def run():
        for _ in fl.Loader(dataset, BATCH, **options) if is_first else loader:
            pass
        return len(dataset)

    return run


def batches(read, rows, stack=np.stack):
    def run():
        for first in range(0, len(rows), BATCH):
            stack([read(row) for row in rows[first : first + BATCH]])
        return len(rows)

    return run


def list_windows(tiles):
    columns = tiles.keep(["path", "window"]).arrays()
    return [*zip(columns["path"], columns["window"].tolist(), strict=True)]


def sample(rows, count):
    return [rows[row] for row in np.random.default_rng(0).permutation(len(rows))[:count]]


def jpeg_tiles(made):
    for name, paths, side in (
        ("12 MP", jpegs(made("12mp"))[::12], 512),
        ("photos", jpegs(made("photos"))[::4], 128),
    ):
        tiles = fl.image_files(paths).tiles(side)
        windows = list_windows(tiles)

        def read(row):
            path, (x1, y1, x2, y2) = row
            return decode_image(path)[:, y1:y2, x1:x2]

        def slice_each(windows=windows):
            pending, current = [], None
            for path, (x1, y1, x2, y2) in windows:
                if path != current:
                    current, image = path, decode_image(path)
                pending.append(image[:, y1:y2, x1:x2])
                if len(pending) == BATCH:
                    torch.stack(pending)
                    pending = []
            return len(windows)

        shuffled = batches(read, sample(windows, 32 if side > 128 else 512), torch.stack)
        yield f"{name}, shuffled", shuffled, epoch(tiles, shuffle=True)
        yield f"{name}, shuffled, first epoch", shuffled, epoch(tiles, shuffle=True, is_first=True)
        yield f"{name}, in order, first epoch", slice_each, epoch(tiles, is_first=True)
        yield f"{name}, in order, by ds[i]", slice_each, lambda tiles=tiles: sum(1 for _ in tiles)


def tiff_windows(made):
    import rasterio
    from rasterio.windows import Window

    photo = np.asarray(Image.open(jpegs(made("12mp"))[0])).transpose(2, 0, 1)
    bands = np.concatenate([photo, photo[:1]]).astype(np.uint16) * 16
    tiled = {"tiled": True, "blockxsize": 256, "blockysize": 256}
    kinds = {
        "4 x uint16, tiled, deflate": (bands, "raw", tiled | {"compress": "deflate", "predictor": 2}),
        "4 x uint16, striped, plain": (bands, "raw", {}),
        "4 x uint16, striped, LZW": (bands, "raw", {"compress": "lzw"}),
        "RGB, tiled, deflate": (photo, "RGB", tiled | {"compress": "deflate"}),
        "RGB, tiled, JPEG": (photo, "RGB", tiled | {"compress": "jpeg", "photometric": "ycbcr"}),
        "RGB, tiled, plain": (photo, "RGB", tiled),
    }
    for number, (name, (pixels, mode, options)) in enumerate(kinds.items()):
        count, height, width = pixels.shape
        if not (path := made("12mp").parent / f"windows-{number}.tif").exists():
            size = {"count": count, "height": height, "width": width, "dtype": pixels.dtype}
            with rasterio.open(path, "w", driver="GTiff", **size, **options) as file:
                file.write(pixels)
        for side in 64, 512:

            def read(row, path=path, side=side, height=height, width=width):
                top, left = np.random.randint(height - side), np.random.randint(width - side)
                with rasterio.open(path) as file:
                    return file.read(window=Window(left, top, side, side))

            # Links, since consecutive rows of one path would share its map.
            links = [path.with_suffix(f".{copy}.tif") for copy in range(2)]
            for link in links:
                link.exists() or link.hardlink_to(path)
            dataset = fl.image_files(links * 24, mode=mode).map(T.RandomCrop(side))
            yield f"{name}, {side}", batches(read, range(48)), epoch(dataset)


def object_crops(made):
    from pycocotools.coco import COCO

    root = made("detection")
    with contextlib.redirect_stdout(None):
        coco = COCO(root / "instances.json")
    steps = v2.Compose([v2.Resize((256, 192)), v2.RandomHorizontalFlip(), v2.PILToTensor()])

    def read(entry):
        x, y, width, height = entry["bbox"]
        image = Image.open(root / "boxes/images" / coco.imgs[entry["image_id"]]["file_name"]).convert("RGB")
        return steps(image.crop((int(x), int(y), int(x + width) + 1, int(y + height) + 1)))

    crops = fl.coco(root / "boxes/images", root / "instances.json").select(slice(300)).object_crops()
    crops = crops.map([T.Resize((256, 192)), T.RandomHorizontalFlip(), T.PILToTensor()])
    peer = batches(read, sample([*coco.anns.values()], 256), torch.stack)
    yield "shuffled", peer, epoch(crops, shuffle=True)
    yield "shuffled, first epoch", peer, epoch(crops, shuffle=True, is_first=True)


def to_original(made):
    matrix, size = np.array([[1.6, 0, 0], [0, 1.6, -128], [0, 0, 1]]), (768, 1024)
    masks = np.random.default_rng(0).random((20, 640, 640), np.float32)
    for name, values, mode in (
        ("logits", masks, "bilinear"),
        ("masks", (masks > 0.5).view(np.uint8), "nearest-exact"),
    ):

        def resize(values=values, mode=mode):
            return len(
                torch.nn.functional.interpolate(torch.from_numpy(values)[None, :, 80:560], size, mode=mode)[0]
            )

        yield name, resize, lambda values=values: len(fl.targets.to_original(values, matrix, size))


def folds(made):
    from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

    for count in 10_000, 1_000_000:
        rng = np.random.default_rng(0)
        labels, patients = rng.integers(0, 10, count), rng.integers(0, min(count // 10, 5000), count)
        dataset = fl.from_arrays({"label": labels, "patient": patients})
        for name, peer, groups in (
            ("stratified", StratifiedKFold, None),
            ("grouped", StratifiedGroupKFold, "patient"),
        ):
            yield (
                f"{name}, {count:,}",
                lambda peer=peer, columns=(labels, labels, patients): (
                    [*peer(5, shuffle=True).split(*columns)] and len(columns[0])
                ),
                lambda dataset=dataset, groups=groups: (
                    dataset.folds(5, stratify="label", groups=groups) and len(dataset)
                ),
            )


def captions(made):
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    if not (folder := made("photos").with_name("captioned")).exists():
        folder.mkdir()
        for number, path in enumerate(jpegs(made("photos"))[::2]):
            (folder / f"{number}.jpg").hardlink_to(path)
            (folder / f"{number}.txt").write_text("a close view of a flower" + " in a field" * (number % 5))
    model = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[PAD]": 0, "?": 1, "a": 2}, "?"))
    model.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=model, pad_token="[PAD]")
    steps = v2.Compose([v2.RandomResizedCrop(224), v2.PILToTensor()])

    def collate(rows):
        images, texts = zip(*rows, strict=True)
        return torch.stack(images), tokenizer(texts, padding=True, return_tensors="pt")

    def read(path):
        return steps(Image.open(path).convert("RGB")), path.with_suffix(".txt").read_text()

    dataset = fl.open(folder).map([T.RandomResizedCrop(224), T.PILToTensor()]).map(tokenizer, "caption")
    yield (
        "tokenized",
        batches(read, [*folder.glob("*.jpg")][:256], collate),
        epoch(dataset, shuffle=True, collate="pad"),
    )


def export(made):
    import datasets
    import webdataset

    datasets.disable_progress_bars()
    out = made("photos").with_name("exported")

    def afresh(write, count):
        def run():
            shutil.rmtree(out, ignore_errors=True)
            out.mkdir()
            write()
            return count

        return run

    cifar = fl.cifar10(made("cifar"), "train").select(slice(10_000))
    for name, dataset in ("photos", fl.image_folder(made("photos"))), ("CIFAR-10", cifar):
        columns = dataset.keep(["path" if name == "photos" else "image", "label"]).arrays()

        def read_rows(columns=columns):
            for image, label in zip(*columns.values(), strict=True):
                if isinstance(image, str):
                    yield Path(image).read_bytes(), int(label)
                else:
                    Image.fromarray(image).save(file := io.BytesIO(), "PNG")
                    yield file.getvalue(), int(label)

        def write_tar(read_rows=read_rows):
            with (out / "a.tar").open("wb") as file, webdataset.TarWriter(file) as writer:
                for key, (image, label) in enumerate(read_rows()):
                    writer.write({"__key__": str(key), "jpg": image, "cls": label})

        def write_parquet(read_rows=read_rows):
            images, labels = zip(*read_rows(), strict=True)
            features = datasets.Features(image=datasets.Image(), label=datasets.Value("int64"))
            datasets.Dataset.from_dict({"image": images, "label": labels}, features).to_parquet(
                out / "a.parquet"
            )

        for peer, write in (write_tar, fl.write_webdataset), (write_parquet, fl.write_parquet):
            ours = afresh(lambda write=write, dataset=dataset: write(dataset, out), len(dataset))
            yield f"{name}, {write.__name__}", afresh(peer, len(dataset)), ours


JOBS = {
    job.__name__: job
    for job in (jpeg_tiles, tiff_windows, object_crops, to_original, folds, captions, export)
}


def measure(run):
    start = time.process_time()
    rows = run()
    return (time.process_time() - start) / rows


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", default=JOBS, help=", ".join(JOBS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cache", type=Path)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        for job in arguments.names:
            for name, *contenders in JOBS[job](
                lambda name: inputs.made(name, arguments.data, arguments.cache or Path(scratch))
            ):
                _, *rounds = ([*map(measure, contenders)] for _ in range(arguments.rounds + 1))
                ratios = sorted(peer / ours for peer, ours in rounds)
                peer, ours = (statistics.median(seconds) * 1000 for seconds in zip(*rounds, strict=True))
                spread = f"{statistics.median(ratios):6.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
                print(f"{job}: {name:40} {peer:9.4f} ms {ours:9.4f} ms {spread}", flush=True)


if __name__ == "__main__":
    main()
