"""Steps that edit each image by a short program."""
