"""Hugging Face's Trainer on any dataset that feedline opens. A run that is resumed sees the same batches.

python examples/with_trainer.py photos --output runs [--resume runs/checkpoint-500]
"""

import argparse

import transformers

import feedline as fl
import feedline.torch
from feedline import transforms as T


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument(
        "--model", default="google/vit-base-patch16-224", help="a name on the hub, or a folder"
    )
    parser.add_argument("--output", required=True)
    parser.add_argument("--resume")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--save-every", type=int, default=500)
    options = parser.parse_args()

    processor = transformers.AutoImageProcessor.from_pretrained(options.model)
    photos = fl.open(options.data).map([T.RandomHorizontalFlip(), T.from_torchvision(processor)])
    train = photos.keep(["image", "label"]).rename(image="pixel_values", label="labels")
    transformers.set_seed(0)
    model = transformers.AutoModelForImageClassification.from_pretrained(
        options.model, num_labels=len(train.classes), ignore_mismatched_sizes=True
    )
    arguments = transformers.TrainingArguments(
        options.output, per_device_train_batch_size=options.batch_size, save_steps=options.save_every
    )
    feedline.torch.install()  # Trainer builds its own loaders
    transformers.Trainer(model, arguments, train_dataset=train).train(options.resume)


if __name__ == "__main__":
    main()
