"""The pictures, files and sizes that the MobileNetV3 notebooks share."""

import os
from pathlib import Path

import numpy as np
import skimage.data
from PIL import Image

IMAGENET = os.environ.get("IMAGENET")  # or write your path here: a folder for each of the 1,000 classes
QUICK = bool(os.environ.get("NOTEBOOKS_QUICK"))  # only to see that every cell runs
FITTED, TOTAL = (16, 32) if QUICK else (200, 1000)  # pictures; those after the fitted ones are scored

WORK = Path(__file__).parent / "work"
WORK.mkdir(exist_ok=True)


def picture_folder() -> Path:
    """IMAGENET, or else unlabelled crops of four photographs that are CC0 or in the public domain."""
    if IMAGENET:
        return Path(IMAGENET).expanduser()
    folder, random = WORK / f"{TOTAL}-crops", np.random.default_rng(0)
    folder.mkdir(exist_ok=True)
    photos = [skimage.data.chelsea(), skimage.data.coffee(), skimage.data.astronaut(), skimage.data.rocket()]
    for number in range(TOTAL):
        photo = photos[number % len(photos)]
        side = int(min(photo.shape[:2]) * random.uniform(0.4, 1))
        top, left = (random.integers(size - side + 1) for size in photo.shape[:2])
        Image.fromarray(photo[top : top + side, left : left + side]).save(folder / f"{number}.jpg")
    return folder


def shorten(net) -> None:
    """For QUICK: put one random layer in place of all blocks but the first, since compiling takes longest."""
    import torch

    torch.manual_seed(0)
    net.blocks = torch.nn.Sequential(net.blocks[0], torch.nn.Conv2d(16, net.conv_head.in_channels, 1, 8))
