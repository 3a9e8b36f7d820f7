"""A head of your own on the detector's parts: it measures the area of the shape in a box.

    python -m examples.own_head [--device cuda]

The pyramid, the pooling and the box head come from `minigrad.detection`. The backbone and the head are here.
"""

import argparse
from typing import Any

import numpy as np

import minigrad
import minigrad.functions as F
import minigrad.links as L
from minigrad import Variable
from minigrad.detection import BoxHead, FeaturePyramid, pool_boxes

SIZE, CHANNELS = 32, 8


class Measurer(minigrad.Chain):
    """A model that classifies each box as an ellipse (1) or a ring (2), and predicts how full it is."""

    def __init__(self) -> None:
        super().__init__()
        with self.init_scope():
            self.fine = L.Convolution2D(1, CHANNELS, 4, stride=4)
            self.coarse = L.Convolution2D(CHANNELS, CHANNELS, 2, stride=2)
            self.pyramid = FeaturePyramid([CHANNELS, CHANNELS], CHANNELS)
            self.box_head = BoxHead(CHANNELS, classes=3, hidden=32)
            self.fill_head = minigrad.Sequential(L.Linear(32), F.relu, L.Linear(1))

    def forward(self, images: Any, boxes: list[Any]) -> tuple[Variable, Variable]:
        fine = F.relu(self.fine(images))
        levels = self.pyramid([fine, F.relu(self.coarse(fine))])
        logits, _ = self.box_head(levels, boxes)
        return logits, self.fill_head(pool_boxes(levels, boxes, 5))[:, 0]


def batch(count: int, rng: np.random.Generator) -> tuple[Any, list[Any], Any, Any]:
    """Images of one shape each, their boxes, their classes, and the fractions of the boxes that they fill."""
    radii, centres = rng.uniform(8, 13, (count, 2)), rng.uniform(13, SIZE - 13, (count, 2))
    labels = rng.integers(1, 3, count)
    holes = np.where(labels == 2, rng.uniform(0.4, 0.8, count), 0)
    cells = np.moveaxis(np.indices((SIZE, SIZE)), 0, 2) + 0.5
    distances = np.linalg.norm((cells - centres[:, None, None]) / radii[:, None, None], axis=3)
    masks = (distances >= holes[:, None, None]) & (distances <= 1)
    images = (masks[:, None] + rng.normal(0, 0.2, (count, 1, SIZE, SIZE))).astype(np.float32)
    boxes = list(np.hstack([centres - radii, centres + radii]).astype(np.float32)[:, None])
    return images, boxes, labels, (masks.sum(axis=(1, 2)) / (4 * radii.prod(axis=1))).astype(np.float32)


def loss_of(model: Measurer, rng: np.random.Generator) -> Variable:
    images, boxes, labels, fills = batch(16, rng)
    logits, predicted = model(model.device.send(images), boxes)
    labels, fills = model.device.send([labels, fills])
    return F.softmax_cross_entropy(logits, labels) + F.mean_absolute_error(predicted, fills)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args(argv)
    np.random.seed(0)
    rng, model = np.random.default_rng(0), Measurer().to_device(args.device)
    optimizer = minigrad.optimizers.Adam().setup(model)
    for step in range(args.steps):
        optimizer.alpha = 0.005 * (1 - step / args.steps)
        optimizer.update(loss_of, model, rng)

    images, boxes, labels, fills = batch(200, rng)
    with minigrad.no_backprop_mode():
        logits, predicted = (minigrad.cuda.to_cpu(y.array) for y in model(model.device.send(images), boxes))
    print(f"Accuracy: {np.mean(logits.argmax(axis=1) == labels):.2f}")
    print(f"Mean error of the area: {100 * np.mean(abs(predicted / fills - 1)):.1f} %")


if __name__ == "__main__":
    main()
