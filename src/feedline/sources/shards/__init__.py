"""Datasets whose rows are packed into large files, called shards, on disk or in a remote store."""
