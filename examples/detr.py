"""Fine-tune Hugging Face's DETR on a COCO file, and score it with pycocotools.

python examples/detr.py coco/val2017 coco/annotations/instances_val2017.json --epochs 0
"""

import argparse

import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.ops import box_convert
from transformers import DetrForObjectDetection

import feedline as fl
from feedline import transforms as T

NORMALISE = [T.ToTensor(), T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]


def fit(model, dataset, options):
    sides = [options.size * tenths // 10 for tenths in range(6, 11)]
    steps = [
        T.RandomHorizontalFlip(),
        T.RandomShortestSize(sides, 5 * options.size // 3),
        T.ConvertBoundingBoxFormat(
            "cxcywh", normalize=True
        ),  # by the size before padding, as DETR was trained
        *NORMALISE,
    ]
    delivery = {"collate": {"image": "pad"}, "output": "torch", "device": model.device}
    loader = fl.Loader(dataset.map(steps), options.batch_size, shuffle=True, seed=0, **delivery)
    optimizer = torch.optim.AdamW(model.parameters(), options.rate)
    for epoch in range(options.epochs):
        total = 0
        for batch in loader:
            labels = [{"class_labels": each["labels"], "boxes": each["boxes"]} for each in batch["objects"]]
            loss = model.train()(batch["image"], batch["valid_pixels"], labels=labels).loss
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            total += loss.item()
        print(f"epoch {epoch}: loss {total / len(loader):.3f}")


@torch.no_grad()
def detections(model, dataset, size):
    """As COCO's results: the matrix leads back to the file's pixels, and `category_ids` to its ids."""
    steps = [T.Resize(size, max_size=5 * size // 3), *NORMALISE]
    dataset = dataset.keep(["image", "image_id"]).with_targets(matrix=fl.targets.Matrix()).map(steps)
    for batch in fl.Loader(dataset, 1, output="torch"):
        found, (height, width) = model.eval()(batch["image"].to(model.device)), batch["image"].shape[2:]
        scores, labels = found.logits[0].softmax(-1)[:, :-1].max(-1)
        boxes = box_convert(found.pred_boxes[0].cpu(), "cxcywh", "xyxy") * torch.tensor([width, height] * 2)
        boxes = torch.from_numpy(fl.targets.to_original(boxes.numpy(), batch["matrix"][0].numpy()))
        for box, score, label in zip(box_convert(boxes, "xyxy", "xywh"), scores, labels, strict=True):
            ids = {"image_id": int(batch["image_id"]), "category_id": dataset.category_ids[label]}
            yield ids | {"bbox": box.tolist(), "score": float(score)}


def mean_ap(annotations, results):
    truth = COCO(annotations)
    evaluation = COCOeval(truth, truth.loadRes(list(results)), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation.stats[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("images")
    parser.add_argument("annotations")
    parser.add_argument("--model", default="facebook/detr-resnet-50", help="a name on the hub, or a folder")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--size", type=int, default=800, help="of the shorter side")
    parser.add_argument("--rate", type=float, default=1e-5, help="the learning rate")
    options = parser.parse_args()

    dataset = fl.coco(options.images, options.annotations, classes="ids")  # as DETR's checkpoints number them
    torch.manual_seed(0)
    model = DetrForObjectDetection.from_pretrained(options.model).to(
        "cuda" if torch.cuda.is_available() else "cpu"
    )
    fit(model, dataset, options)
    print(f"mAP {mean_ap(options.annotations, detections(model, dataset, options.size)):.4f}")


if __name__ == "__main__":
    main()
