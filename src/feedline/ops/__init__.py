"""Transforms: their base classes, the built-in ones, and how targets follow an image."""
