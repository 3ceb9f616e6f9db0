"""Train a small network on CIFAR-10 in plain JAX.

python examples/cifar10_jax.py data --download
"""

import argparse

import jax
import jax.numpy as jnp

import feedline as fl
from feedline import transforms as T

MEAN, STD = (125.3, 123.0, 113.9), (63.0, 62.1, 66.7)


def initial_weights(key):
    shapes = (3, 3, 3, 32), (3, 3, 32, 64), (3, 3, 64, 128), (4 * 4 * 128, 10)
    initial = jax.nn.initializers.lecun_normal()
    return [initial(jax.random.fold_in(key, layer), shape) for layer, shape in enumerate(shapes)]


def logits(weights, images):
    for kernel in weights[:-1]:
        axes = "NHWC", "HWIO", "NHWC"
        images = jax.nn.relu(jax.lax.conv_general_dilated(images, kernel, (2, 2), "SAME", None, None, axes))
    return images.reshape(len(images), -1) @ weights[-1]


@jax.jit
def train_step(weights, velocities, images, labels):
    def loss_of(weights):
        return -jax.nn.log_softmax(logits(weights, images))[jnp.arange(len(labels)), labels].mean()

    loss, gradients = jax.value_and_grad(loss_of)(weights)
    velocities = jax.tree.map(lambda velocity, gradient: 0.9 * velocity + gradient, velocities, gradients)
    return (
        jax.tree.map(lambda weight, velocity: weight - 0.01 * velocity, weights, velocities),
        velocities,
        loss,
    )


@jax.jit
def count_correct(weights, images, labels, valid):
    return ((logits(weights, images).argmax(1) == labels) & valid).sum()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", help="the folder that holds CIFAR-10, or is to")
    parser.add_argument("--download", action="store_true")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=128)
    options = parser.parse_args()

    # Without ToTensor the images stay HWC, and Normalize works on 0 to 255.
    train, test = (fl.cifar10(options.data, split, download=options.download) for split in ("train", "test"))
    train = train.map([T.RandomCrop(32, padding=4), T.RandomHorizontalFlip(), T.Normalize(MEAN, STD)])
    test = test.map(T.Normalize(MEAN, STD))

    # "drop" and "pad" give every batch one shape, so each function is compiled once.
    size, columns = options.batch_size, ("image", "label")
    train_loader = fl.Loader(train, size, shuffle=True, seed=0, last="drop", output="jax", as_tuple=columns)
    test_loader = fl.Loader(test, size, last="pad", output="jax", as_tuple=(*columns, "valid"))

    weights = initial_weights(jax.random.key(0))
    velocities = jax.tree.map(jnp.zeros_like, weights)
    for epoch in range(options.epochs):
        for images, labels in train_loader:
            weights, velocities, loss = train_step(weights, velocities, images, labels)
        correct = sum(count_correct(weights, *batch) for batch in test_loader)
        print(f"epoch {epoch}: loss {loss:.3f}, accuracy {correct / len(test):.1%}")


if __name__ == "__main__":
    main()
