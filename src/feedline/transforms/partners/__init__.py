"""Steps that make one sample from several rows of a dataset."""
