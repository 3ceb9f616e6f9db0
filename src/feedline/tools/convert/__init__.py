"""Writing datasets as MindRecord."""
