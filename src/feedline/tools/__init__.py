"""Jobs on whole datasets."""
