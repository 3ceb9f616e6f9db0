"""DETR's mAP through feedline, beside that through its own processor. It downloads the model by name.

python benchmarks/detr_map.py DATA

DATA holds dense/coco-tiny.
"""

import contextlib
import os
import sys
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

import detr
import torch
from PIL import Image
from pycocotools.coco import COCO
from torchvision.ops import box_convert
from transformers import AutoImageProcessor, DetrForObjectDetection

import feedline as fl

MODEL = "facebook/detr-resnet-50"


@torch.no_grad()
def through_its_processor(model, images, annotations):
    processor = AutoImageProcessor.from_pretrained(MODEL)
    for entry in COCO(annotations).imgs.values():
        image = Image.open(images / entry["file_name"]).convert("RGB")
        outputs = model(**processor(image, return_tensors="pt"))
        (found,) = processor.post_process_object_detection(outputs, 0, [image.size[::-1]])
        boxes = box_convert(found["boxes"], "xyxy", "xywh")
        for box, score, label in zip(boxes, found["scores"], found["labels"], strict=True):
            yield {
                "image_id": entry["id"],
                "category_id": int(label),
                "bbox": box.tolist(),
                "score": float(score),
            }


def main():
    root = Path(sys.argv[1]) / "dense/coco-tiny"
    images, annotations = root / "val2017", str(root / "annotations/instances_val2017.json")
    model = DetrForObjectDetection.from_pretrained(MODEL).eval()
    for name, results in [
        ("feedline", detr.detections(model, fl.coco(images, annotations, classes="ids"), 800)),
        ("its processor", through_its_processor(model, images, annotations)),
    ]:
        with contextlib.redirect_stdout(None):
            score = detr.mean_ap(annotations, results)
        print(f"mAP through {name}: {score:.4f}", flush=True)


if __name__ == "__main__":
    main()
