"""Draw docs/overview.png from the example: python docs/make_overview.py"""

import io
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

import jaxrt
from jaxrt import plot
from jaxrt.io.files import atomic_path

DOCS = Path(__file__).parent
DIGITS = DOCS.parent / "examples/digits"


def main() -> None:
    model, images = jaxrt.load(DIGITS / "model.circle"), np.load(DIGITS / "images.npy")
    ranges = jaxrt.calibrate(model, images, histograms=True)
    quantized = jaxrt.quantize(model, ranges, effort="none")  # the percentiles that the plots show

    figure = Figure(figsize=(10, 4.9), layout="constrained")
    upper, lower = figure.subfigures(2, height_ratios=(3, 1.6))
    left, right = upper.subplots(1, 2, width_ratios=(5, 4))
    plot.ranges(ranges, ax=left)
    plot.histogram(ranges, "logits", method=["percentile", "mse"], ax=right)
    plot.graph(quantized, jaxrt.compare(model, quantized, images), ax=lower.subplots())

    drawn = io.BytesIO()
    figure.savefig(drawn, dpi=130)
    with atomic_path(DOCS / "overview.png") as scratch:  # a palette makes it a third of the size
        few_colours = Image.open(drawn).convert("RGB").quantize(255, Image.Quantize.MAXCOVERAGE)
        few_colours.save(scratch, "PNG", optimize=True)


if __name__ == "__main__":
    main()
