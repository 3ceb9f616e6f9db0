"""CIFAR and MNIST: small datasets that are known by name, and can be downloaded."""
