"""Keras 3, with any backend, on any dataset that feedline opens.

KERAS_BACKEND=torch python examples/with_keras.py photos
"""

import argparse

import keras
from torch.utils.data import default_collate

import feedline as fl
from feedline import transforms as T
from feedline.torch import DataLoader


def pairs(samples):
    return default_collate([(each["image"], each["label"]) for each in samples])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--size", type=int, default=128)
    options = parser.parse_args()

    train = fl.open(options.data).map(
        [T.RandomResizedCrop(options.size), T.Rescale(1 / 255, 0)]
    )  # channels last
    keras.utils.set_random_seed(0)
    layers = keras.layers.Conv2D(32, 3, 2, activation="relu"), keras.layers.GlobalAveragePooling2D()
    model = keras.Sequential([*layers, keras.layers.Dense(len(train.classes), "softmax")])
    model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy", metrics=["accuracy"])
    loader = DataLoader(train, options.batch_size, shuffle=True, collate_fn=pairs)
    history = model.fit(loader, epochs=options.epochs, shuffle=False, verbose=2).history
    print(f"accuracy {history['accuracy'][-1]:.1%}")


if __name__ == "__main__":
    main()
