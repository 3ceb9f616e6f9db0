"""Draw the manual's chart from the figures that `run.py --json` saved.

python benchmarks/chart.py FIGURES.json docs/benchmarks.png
"""

import json
import statistics
import sys
from pathlib import Path

from matplotlib.figure import Figure

PANELS = {
    "CIFAR-10: crop, flip, normalise": (
        "cifar",
        {
            "ours.cifar": "feedline",
            "peers.cifar_mlx": "mlx-data",
            "peers.cifar_dali": "DALI (CPU)",
            "peers.cifar_torchvision": "torchvision",
        },
    ),
    "Photos: decode, resized crop, flip, normalise": (
        "photos",
        {
            "ours.photos": "feedline",
            "ours.photos_first_epoch": "feedline, first epoch",
            "peers.photos_tfdata": "tf.data",
            "peers.photos_dali": "DALI (CPU)",
            "peers.photos_v2": "torchvision v2",
        },
    ),
}


def main(figures, target):
    results = json.loads(Path(figures).read_text())
    figure = Figure(figsize=(11, 2.4), layout="constrained")
    for axes, (title, (suite, names)) in zip(figure.subplots(1, len(PANELS)), PANELS.items(), strict=True):
        rates = [statistics.median(results[suite][name]["rates"]) for name in names]
        colours = ["#1f6feb" if name.startswith("ours") else "#9aa4af" for name in names]
        axes.bar_label(axes.barh(list(names.values()), rates, color=colours), fmt="{:,.0f}", padding=3)
        axes.set(title=title, xlabel="images a second, on two cores", xticks=[], xlim=(0, 1.2 * max(rates)))
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(target, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
