"""Pictures of a dataset's samples."""
