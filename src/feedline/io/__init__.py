"""Bytes to arrays and back: image codecs, archives, tables, records, caches and remote files."""
