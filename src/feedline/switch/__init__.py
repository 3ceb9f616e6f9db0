"""Running the datasets and transforms that users already have, under torch's own interface."""
