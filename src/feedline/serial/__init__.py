"""Transforms and datasets as JSON."""
