"""Saved transforms, datasets and loader states, and COCO files."""

import contextlib
import json
from pathlib import Path

import numpy as np
from fuzzing import damage
from ops.catalogue import all_cases
from PIL import Image
from support import ROOT
from support.loading import labels, numbers
from support.shards import picture

import feedline as fl
from feedline import transforms as T

_STORED = ROOT / "tests/stored"
_DATA = {"data/cifar10/data_batch_1.bin": bytes(6 * 3073), "data/cifar10/test_batch.bin": bytes(3073)}
_DATA |= {f"data/images/{name}/1.jpg": picture(0, "JPEG") for name in ("cat", "dog")}
_NOT_JSON = [None, True, -1, 0, 3, 20, 21, 2**63, 2**70, 1.5, "", "8", "\ud800", b"8", [], {}, np.int64(4)]


def transforms():
    stored = (_STORED / "transform-1.json").read_text()
    texts = [stored.replace('"shift", "registered": true, "by"', '"Pad", "padding"')] * 20
    for entry in json.loads((_STORED / "mindspore/operations.json").read_text()).values():
        with contextlib.suppress(fl.DataError):  # some cannot carry over
            T.from_json(text := json.dumps(entry))
            texts.append(text)
    texts += [case.op.to_json() for case in all_cases()]
    return [text.encode() for text in texts]


def damage_json(text, chance):
    if chance.random() < 0.3:
        return damage.to_bytes(text, chance)
    return json.dumps(damage.to_tree(json.loads(text), chance)).encode()


def read_transform(text):
    saved = T.from_json(text).to_json()
    assert T.from_json(saved).to_json() == saved


def datasets():
    names = ["dataset-1"] * 3 + ["mindspore/pipeline-cifar10", "mindspore/pipeline-imagefolder"]
    return [json.loads(Path(_STORED, f"{name}.json").read_text()) for name in names]


def read_dataset(tree):
    damage.write(_DATA)
    fl.from_json(json.dumps(tree))


def cocos():
    masks = [
        [[1, 1.5, 4, 1, 3e0, 4]],
        {"size": [5, 7], "counts": [6, 3, 26]},
        {"size": [5, 7], "counts": "632Od0"},
    ]
    thing = {
        "image_id": 1,
        "category_id": 2,
        "bbox": [1, 1, 3, 3],
        "area": 4,
        "iscrowd": 0,
        "keypoints": [2, 2, 1],
    }
    tree = {
        "images": [{"id": 1, "file_name": "a.png", "height": 5, "width": 7}],
        "annotations": [thing | {"id": 3, "segmentation": mask} for mask in masks],
        "categories": [{"id": 2, "name": "cat", "supercategory": "none", "keypoints": ["nose"]}],
    }
    return [json.dumps(tree).encode()]


def read_coco(text):
    damage.write({"coco.json": text})
    Image.new("RGB", (7, 5)).save("a.png")
    fl.coco(".", "coco.json", masks=True, keypoints=True, crowds=True).keep("objects").arrays()


def _loader():
    return fl.Loader(numbers(20), 4, shuffle=True, workers=0)


def states():
    return [_loader().state_dict() | {"seed": 7, "position": 8}]


def damage_state(state, chance):
    return damage.to_tree(state, chance, _NOT_JSON)


def read_state(state):
    loader = _loader()
    try:
        loader.load_state_dict(state)
    except ValueError as error:
        if "state" not in str(error):
            raise
        return "refused"
    assert sum(map(len, labels(loader))) == (20 - state["position"] or 20)
    return "read"
