"""COCO, and what labelling tools export in its format."""
