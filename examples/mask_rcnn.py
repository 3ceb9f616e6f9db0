"""Train torchvision's Mask R-CNN on a COCO file.

python examples/mask_rcnn.py coco/train2017 coco/annotations/instances_train2017.json
"""

import argparse

import torch
from torchvision.models import detection
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

import feedline as fl
from feedline import transforms as T


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("images")
    parser.add_argument("annotations")
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--size", type=int, default=800, help="of the shorter side")
    parser.add_argument("--backbone", default="resnet50")
    parser.add_argument("--proposals", type=int, default=512, help="that the heads learn from, in each image")
    options, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else None

    # An R-CNN takes label 0 for the background, and a list of images, which it resizes and pads by itself.
    steps = [T.RandomIoUCrop(), T.RandomHorizontalFlip(), T.SanitizeBoundingBoxes(), T.ToTensor()]
    train = fl.coco(options.images, options.annotations, masks=True, background=True).map(steps)
    loader = fl.Loader(
        train,
        options.batch_size,
        shuffle=True,
        seed=0,
        collate={"image": "list"},
        output="torch",
        device=device,
    )

    torch.manual_seed(0)
    backbone = resnet_fpn_backbone(
        backbone_name=options.backbone, weights=None, norm_layer=torch.nn.BatchNorm2d, trainable_layers=5
    )
    model = detection.MaskRCNN(
        backbone, len(train.classes), min_size=options.size, box_batch_size_per_image=options.proposals
    ).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    for epoch in range(options.epochs):
        total = 0
        for batch in loader:
            loss = sum(model(batch["image"], batch["objects"]).values())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
        print(f"epoch {epoch}: loss {total / len(loader):.3f}")


if __name__ == "__main__":
    main()
