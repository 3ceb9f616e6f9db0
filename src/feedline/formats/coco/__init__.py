"""COCO's JSON of images and objects."""
