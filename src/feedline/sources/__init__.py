"""The readers, which turn files into a Dataset, and `fl.open`, which picks one. `open.py` lists the formats."""
