"""Finding files, and returning a Dataset. `open.py` lists the formats."""
