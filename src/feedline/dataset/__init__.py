"""Dataset: a source plus steps."""
