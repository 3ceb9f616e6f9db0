"""The painted scenes as COCO and YOLO lay them out, for the manual and the examples."""

import json

import numpy as np
from support.painted import scene

NAMES = ["kite", "flag", "leaf"]


def write_coco(folder, count=8):
    (folder / "train2017").mkdir(parents=True)
    (folder / "annotations").mkdir()
    images, annotations = [], []
    for row in range(count):
        picture, found = scene(row)
        picture.save(folder / f"train2017/{row}.jpg")
        images.append(
            {"id": row, "file_name": f"{row}.jpg", "width": picture.width, "height": picture.height}
        )
        for each in found:
            x1, y1, x2, y2 = map(float, each["boxes"])
            shape = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1) / 2}
            shape |= {
                "segmentation": [np.ravel(each["ring"]).tolist()],
                "keypoints": np.ravel(each["keypoints"]).tolist(),
            }
            ids = {
                "id": len(annotations) + 1,
                "image_id": row,
                "category_id": 1 + 2 * int(each["labels"] % 3),
            }
            annotations.append(ids | shape | {"iscrowd": 0})
    points = ["left_eye", "right_eye"]
    categories = [
        {"id": 1 + 2 * number, "name": name, "keypoints": points} for number, name in enumerate(NAMES)
    ]
    document = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    (folder / "annotations/instances_train2017.json").write_text(json.dumps(document))
    return folder / "train2017", folder / "annotations/instances_train2017.json"


def write_yolo(folder, count=8):
    for kind in "images", "labels":
        (folder / "train" / kind).mkdir(parents=True)
    for row in range(count):
        picture, found = scene(row)
        picture.save(folder / f"train/images/{row}.jpg")
        rings = ((each["labels"] % 3, *np.divide(each["ring"][:3], picture.size).ravel()) for each in found)
        (folder / f"train/labels/{row}.txt").write_text(
            "".join(" ".join(map(str, ring)) + "\n" for ring in rings)
        )
    (folder / "data.yaml").write_text(json.dumps({"train": "train/images", "names": NAMES}))
    return folder
