"""YOLO's label files and VOC's XML. No path in them is followed."""

from pathlib import Path

import numpy as np
from fuzzing import damage
from fuzzing.datasets import naming_a_file
from support.shards import picture

import feedline as fl

_BOX = b"<bndbox><xmin>1</xmin><ymin>2.5</ymin><xmax>4</xmax><ymax>5</ymax></bndbox>"
_OBJECT = b"<object><name>dog</name>%b</object>" % _BOX


def files():
    return [
        {"labels/1.txt": b"0 0.5 0.5 0.25 2.5e-1\r\n1 0.1 0.1 0.9 0.2 0.5 0.8\n"},
        {
            "annotations/1.xml": b'<?xml version="1.0" encoding="utf-8"?><annotation>%b</annotation>'
            % (_OBJECT * 2)
        },
    ]


def read(files):
    damage.write({"images/1.png": picture(0, "PNG"), **files})
    with naming_a_file():
        dataset = fl.yolo(Path.cwd(), masks=True) if "labels/1.txt" in files else fl.voc(Path.cwd())
        assert np.isfinite(dataset[0]["objects"]["boxes"]).all()
