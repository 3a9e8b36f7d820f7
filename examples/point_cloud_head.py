"""A small head on RoI-aware pooling, which classifies generated 3-D objects in cluttered point clouds.

    python -m examples.point_cloud_head [--device cuda]

Two classes are the same ramp, rising toward the front of its box or toward the back. They can be told apart
only because the voxels turn with the box.
"""

import argparse
from typing import Any, NamedTuple

import numpy as np

import minigrad
import minigrad.functions as F
import minigrad.links as L
from minigrad import Variable

CLASSES = ("crate", "ball", "cone", "ramp up", "ramp down")
OBJECTS, POINTS, CLUTTER = 4, 60, 600  # in a cloud, on an object, and scattered over a cloud
GRID = 6


class Clouds(NamedTuple):
    points: Any  # (P, 3)
    features: Any  # (P, 2): height, and a reflectance that is higher on objects, if only on average
    point_indices: Any
    rois: Any  # (R, 7) as (cx, cy, z, sx, sy, sz, yaw)
    roi_indices: Any
    labels: Any


class Head(minigrad.Chain):
    def __init__(self) -> None:
        super().__init__()
        with self.init_scope():
            self.embed = L.Linear(8, initial_bias=0.5)
            self.conv = L.ConvolutionND(3, None, 16, 3)
            self.fc = L.Linear(len(CLASSES))

    def forward(self, clouds: Clouds) -> Variable:
        # The layer before the pooling learns through it.
        voxels = F.roi_aware_pooling_3d(
            F.relu(self.embed(clouds.features)),
            clouds.points,
            clouds.rois,
            GRID,
            roi_indices=clouds.roi_indices,
            point_indices=clouds.point_indices,
        )
        return self.fc(F.relu(self.conv(voxels.transpose(0, 4, 1, 2, 3))))


def surfaces(rng: np.random.Generator, labels: Any) -> Any:
    """Points on each object, (R, POINTS, 3), in a cube from -1 to 1."""
    rays = rng.normal(size=(len(labels), POINTS, 3))
    crate, ball = (rays / np.linalg.norm(rays, order, axis=2, keepdims=True) for order in (np.inf, 2))
    cone = np.dstack([ball[..., :2], 1 - 2 * np.hypot(ball[..., 0], ball[..., 1])])
    ramp = rng.uniform(-1, 1, rays.shape)[..., [0, 1, 0]]
    return np.choose(labels[:, None, None], [crate, ball, cone, ramp, ramp * [1, 1, -1]])


def make_clouds(rng: np.random.Generator, count: int, device: Any) -> Clouds:
    """`count` point clouds, in which objects of any size and heading stand in a row, 5 metres apart."""
    total = count * OBJECTS
    labels, sizes = rng.integers(len(CLASSES), size=total), rng.uniform(1, 3, (total, 3))
    places, yaws = 5 * (np.arange(total) % OBJECTS), rng.uniform(-np.pi, np.pi, total)
    local = surfaces(rng, labels) * sizes[:, None] / 2
    ground = places[:, None] + (local[..., 0] + 1j * local[..., 1]) * np.exp(1j * yaws)[:, None]
    objects = np.dstack([ground.real, ground.imag, local[..., 2] + sizes[:, 2:] / 2])
    clutter = rng.uniform([-2.5, -2.5, 0], [5 * OBJECTS - 2.5, 2.5, 3], (count, CLUTTER, 3))
    points = np.hstack([objects.reshape(count, -1, 3), clutter]).reshape(-1, 3)
    points += rng.normal(0, 0.03, points.shape)

    is_object = np.tile(np.arange(OBJECTS * POINTS + CLUTTER) < OBJECTS * POINTS, count)
    features = np.column_stack([points[:, 2] / 3, rng.normal(is_object, 0.5)]).astype(np.float32)
    # As from a detector: a little too large, and a little off.
    rois = np.column_stack([places, np.zeros((total, 2)), 1.1 * sizes, yaws]) + rng.normal(
        0, 0.05, (total, 7)
    )
    point_indices, roi_indices = (np.repeat(np.arange(count), len(rows) // count) for rows in (points, rois))
    return Clouds(*device.send([points, features, point_indices, rois, roi_indices, labels]))


def train(model: Head, steps: int) -> None:
    rng, optimizer = np.random.default_rng(0), minigrad.optimizers.Adam().setup(model)
    for step in range(steps):
        optimizer.alpha = 3e-3 * (1 - step / steps)
        clouds = make_clouds(rng, 8, model.device)
        optimizer.update(F.softmax_cross_entropy, model(clouds), clouds.labels)


def print_table(model: Head) -> None:
    clouds = make_clouds(np.random.default_rng(1), 125, model.device)
    with minigrad.no_backprop_mode():
        logits, labels = minigrad.cuda.to_cpu([model(clouds).array, clouds.labels])
    predicted = logits.argmax(axis=1)
    print("true \\ found" + "".join(f"{name:>11}" for name in CLASSES))
    for label, name in enumerate(CLASSES):
        counts = np.bincount(predicted[labels == label], minlength=len(CLASSES))
        print(f"{name:12}" + "".join(f"{count:11}" for count in counts))
    print(f"Accuracy on {len(labels)} new objects: {np.mean(predicted == labels):.3f}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, default=400)
    args = parser.parse_args(argv)
    np.random.seed(0)
    model = Head().to_device(args.device)
    train(model, args.steps)
    print_table(model)


if __name__ == "__main__":
    main()
