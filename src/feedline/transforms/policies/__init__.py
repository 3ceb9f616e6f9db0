"""Augmentation policies: each image gets a few operations, drawn from a menu."""
