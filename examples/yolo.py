"""Train a small one-stage detector with YOLO's recipe, from batches in its flat layout.

python examples/yolo.py dataset/data.yaml
"""

import argparse
from itertools import pairwise

import torch
from torch import nn
from torchvision.ops import sigmoid_focal_loss

import feedline as fl
from feedline import transforms as T


def recipe(size, epochs):
    """The last tenth of the epochs has no mosaic."""
    return [
        T.ByEpoch({0: T.Mosaic(size), epochs - epochs // 10: T.Mosaic(size, prob=0)}),
        T.SanitizeBoundingBoxes(min_size=2, min_visibility=0.1, max_aspect=100),
        T.RandomHSV(),
        T.RandomHorizontalFlip(),
        T.ConvertBoundingBoxFormat("cxcywh", normalize=True),
        T.ToTensor(),
    ]


def network(classes, widths=(3, 16, 32, 64, 64)):
    """For each cell of 16 x 16 pixels: a box, and a score for each class."""
    blocks = [
        nn.Sequential(nn.Conv2d(inputs, outputs, 5, 2, 2, bias=False), nn.BatchNorm2d(outputs), nn.SiLU())
        for inputs, outputs in pairwise(widths)
    ]
    return nn.Sequential(*blocks, nn.Conv2d(widths[-1], 4 + classes, 3, padding=1))


def loss_of(cells, objects):
    """The cell under an object's centre answers for it. `sample` says in which image that is."""
    boxes, sample, side = objects["boxes"], objects["sample"], cells.shape[-1]
    column, row = (boxes[:, :2] * side).long().clamp(max=side - 1).T
    present = torch.zeros_like(cells[:, 4:])
    present[sample, objects["labels"], row, column] = 1
    wanted = torch.cat([boxes[:, :2] * side % 1, boxes[:, 2:]], dim=1)
    misplaced = (cells[sample, :4, row, column].sigmoid() - wanted).abs().sum()
    return (sigmoid_focal_loss(cells[:, 4:], present, reduction="sum") + misplaced) / max(len(boxes), 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", help="data.yaml, or its folder")
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--size", type=int, default=640)
    options, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else None

    train = fl.yolo(options.data).map(recipe(options.size, options.epochs))
    loader = fl.Loader(
        train,
        options.batch_size,
        shuffle=True,
        seed=0,
        collate={"objects": "flat"},
        output="torch",
        device=device,
    )
    torch.manual_seed(0)
    model = network(len(train.classes)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for epoch in range(options.epochs):
        total = 0
        for batch in loader:
            loss = loss_of(model(batch["image"]), batch["objects"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
        print(f"epoch {epoch}: loss {total / len(loader):.3f}")


if __name__ == "__main__":
    main()
