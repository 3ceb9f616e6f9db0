"""MindRecord, the record format of MindSpore: paged data files, each with an SQLite index beside it."""
