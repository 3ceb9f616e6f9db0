"""Records packed in large files, on disk or in a remote store."""
