"""Hugging Face's datasets, as objects and as saved folders."""
