"""Well-known datasets, in the layouts in which they are published."""
