"""Several image steps as one pass over the pixels."""
