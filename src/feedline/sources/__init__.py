"""One module a source: each finds its files and returns a Dataset."""
