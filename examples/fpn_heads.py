"""A box head and a mask head over a feature pyramid, in plain Chainer style.

    python -m examples.fpn_heads [--device cuda]

They learn to classify, locate and segment generated shapes from rough boxes. No object is large enough for
the top level, and every tenth batch has no boxes at all. Neither needs a special case.
"""

import argparse
from typing import Any, NamedTuple

import numpy as np

import minigrad
import minigrad.functions as F
import minigrad.links as L
from minigrad import Variable

SIZE, CHANNELS, STRIDES = 64, 16, (4, 8, 16)
CLASSES = ("ellipse", "triangle", "cross")
# A box's `loc` is how far its corners are from the object's, in this fraction of its sides.
LOC_UNIT = 0.1


class Pyramid(minigrad.Chain):
    def __init__(self) -> None:
        super().__init__()
        with self.init_scope():
            self.stem = L.Convolution2D(CHANNELS, 4, stride=2, pad=1)
            self.down = minigrad.ChainList(*(L.Convolution2D(CHANNELS, 4, stride=2, pad=1) for _ in STRIDES))
            self.lateral = minigrad.ChainList(*(L.Convolution2D(CHANNELS, 1) for _ in STRIDES))

    def forward(self, x: Any) -> list[Variable]:
        h, hs = F.relu(self.stem(x)), []
        for down, lateral in zip(self.down, self.lateral):
            h = F.relu(down(h))
            hs.append(lateral(h))
        for level in reversed(range(len(hs) - 1)):
            hs[level] += F.unpooling_2d(hs[level + 1], 2, cover_all=False)
        return hs


def pool(hs: list[Variable], rois: list[Any], roi_indices: list[Any], outsize: int) -> Variable:
    """The features of all boxes, from `rois` and `roi_indices` by level. See `F.roi_pyramid_align_2d`."""
    pooled = [
        F.roi_average_align_2d(h, boxes, indices, outsize, 1 / stride, 2, aligned=True)
        for h, boxes, indices, stride in zip(hs, rois, roi_indices, STRIDES)
    ]
    return F.concat(pooled, axis=0)


class BoxHead(minigrad.Chain):
    def __init__(self) -> None:
        super().__init__()
        with self.init_scope():
            self.fc1 = L.Linear(128)
            self.fc2 = L.Linear(128)
            self.loc = L.Linear(len(CLASSES) * 4, initialW=minigrad.initializers.Normal(0.001))
            self.conf = L.Linear(len(CLASSES), initialW=minigrad.initializers.Normal(0.01))

    def forward(
        self, hs: list[Variable], rois: list[Any], roi_indices: list[Any]
    ) -> tuple[Variable, Variable]:
        h = F.relu(self.fc1(pool(hs, rois, roi_indices, 7)))
        h = F.relu(self.fc2(h))
        return F.reshape(self.loc(h), (len(h), len(CLASSES), 4)), self.conf(h)


class MaskHead(minigrad.Chain):
    def __init__(self) -> None:
        super().__init__()
        he = minigrad.initializers.HeNormal()
        with self.init_scope():
            self.convs = minigrad.ChainList(
                *(L.Convolution2D(CHANNELS, 3, pad=1, initialW=he) for _ in range(4))
            )
            self.up = L.Deconvolution2D(CHANNELS, 2, stride=2, initialW=he)
            self.seg = L.Convolution2D(len(CLASSES), 1)

    def forward(self, hs: list[Variable], rois: list[Any], roi_indices: list[Any]) -> Variable:
        h = pool(hs, rois, roi_indices, 14)
        for conv in self.convs:
            h = F.relu(conv(h))
        return self.seg(F.relu(self.up(h)))


class Batch(NamedTuple):
    """Images, boxes by level, and targets, which have a row for each box, level by level."""

    images: Any
    rois: list[Any]
    roi_indices: list[Any]
    labels: Any
    locs: Any
    masks: Any


class Heads(minigrad.Chain):
    def __init__(self) -> None:
        super().__init__()
        with self.init_scope():
            self.pyramid, self.box_head, self.mask_head = Pyramid(), BoxHead(), MaskHead()

    def forward(self, batch: Batch) -> tuple[Variable, Variable, Variable]:
        """Each box's class scores, and its `loc` and mask for its true class."""
        hs = self.pyramid(batch.images)
        locs, confs = self.box_head(hs, batch.rois, batch.roi_indices)
        segs = self.mask_head(hs, batch.rois, batch.roi_indices)
        true_class = np.arange(len(confs)), batch.labels
        return confs, locs[true_class], segs[true_class]

    def loss(self, batch: Batch) -> Variable:
        confs, locs, segs = self(batch)
        loc_loss = F.sum(F.huber_loss(locs, batch.locs, 1)) / max(len(locs), 1)
        return (
            F.softmax_cross_entropy(confs, batch.labels)
            + loc_loss
            + F.sigmoid_cross_entropy(segs, batch.masks)
        )


def inside(labels: Any, boxes: Any, ys: Any, xs: Any) -> Any:
    """For each object, whether it covers each point of its grid of `ys` by `xs`."""
    y1, x1, y2, x2 = boxes.T[:, :, None, None]
    v, u = 2 * (ys[..., :, None] - y1) / (y2 - y1) - 1, abs(2 * (xs[..., None, :] - x1) / (x2 - x1) - 1)
    shapes = u**2 + v**2 < 1, 2 * u < v + 1, np.minimum(u, abs(v)) < 1 / 3
    return np.choose(labels[:, None, None], shapes) & (np.maximum(u, abs(v)) < 1)


def sides(boxes: Any) -> Any:
    return np.tile(boxes[:, 2:] - boxes[:, :2], 2)


def make_batch(rng: np.random.Generator, count: int, boxes_each: int, device: Any) -> Batch:
    """`count` images of one object, with `boxes_each` rough boxes around it."""
    sizes, labels = rng.uniform(14, 36, (count, 2)), rng.integers(len(CLASSES), size=count)
    starts, pixels = rng.uniform(0, SIZE - sizes), np.arange(SIZE) + 0.5
    objects = np.hstack([starts, starts + sizes])
    images = inside(labels, objects, pixels, pixels)[:, None] * rng.uniform(0.5, 1.5, (count, 3, 1, 1))
    images += rng.normal(0, 0.3, images.shape)

    image_indices = np.repeat(np.arange(count), boxes_each)
    rois = objects[image_indices] + rng.uniform(-0.15, 0.15, (len(image_indices), 4)) * sides(
        objects[image_indices]
    )
    levels = np.digitize(np.sqrt(sides(rois)[:, :2].prod(axis=1)), [24, 48])
    order = np.argsort(levels)
    image_indices, rois, levels = image_indices[order], rois[order], levels[order]

    grid = rois[:, :2, None] + sides(rois)[:, :2, None] * (np.arange(28) + 0.5) / 28
    masks = inside(labels[image_indices], objects[image_indices], grid[:, 0], grid[:, 1])
    locs = (objects[image_indices] - rois) / sides(rois) / LOC_UNIT
    by_level = [[rows[levels == level] for level in range(len(STRIDES))] for rows in (rois, image_indices)]
    targets = labels[image_indices], locs.astype(np.float32), masks.astype(np.int32)
    return Batch(*device.send([images.astype(np.float32), *by_level, *targets]))


def train(model: Heads, steps: int, images: int = 8) -> list[float]:
    rng, optimizer, losses = np.random.default_rng(0), minigrad.optimizers.Adam().setup(model), []
    for step in range(steps):
        optimizer.alpha = 3e-3 * (1 - step / steps)
        loss = model.loss(make_batch(rng, images, 2 if step % 10 else 0, model.device))
        model.cleargrads()
        loss.backward()
        optimizer.update()
        losses.append(loss.item())
    return losses


def box_iou(a: Any, b: Any) -> Any:
    shared = (np.minimum(a[:, 2:], b[:, 2:]) - np.maximum(a[:, :2], b[:, :2])).clip(0).prod(axis=1)
    return shared / (sides(a)[:, :2].prod(axis=1) + sides(b)[:, :2].prod(axis=1) - shared)


def print_table(model: Heads) -> None:
    batch = make_batch(np.random.default_rng(1), 200, 1, model.device)
    with minigrad.no_backprop_mode():
        confs, locs, segs = minigrad.cuda.to_cpu([y.array for y in model(batch)])
    truth = Batch(*minigrad.cuda.to_cpu(batch))
    rois = np.concatenate(truth.rois)
    objects, moved = (rois + loc * LOC_UNIT * sides(rois) for loc in (truth.locs, locs))
    mask_iou = ((segs > 0) & truth.masks).sum((1, 2)) / ((segs > 0) | truth.masks).sum((1, 2))
    scores = [confs.argmax(axis=1) == truth.labels, box_iou(rois, objects), box_iou(moved, objects), mask_iou]

    print("stride  boxes  accuracy  box IoU before  box IoU after  mask IoU")
    levels = np.repeat(STRIDES, list(map(len, truth.rois)))
    for stride in STRIDES:
        rows = levels == stride
        cells = [f"{score[rows].mean():.2f}" if rows.any() else "-" for score in scores]
        print("{:>6}{:>7}{:>10}{:>16}{:>15}{:>10}".format(stride, rows.sum(), *cells))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, default=500)
    args = parser.parse_args(argv)
    np.random.seed(0)
    model = Heads().to_device(args.device)
    losses = train(model, args.steps)
    print_table(model)
    print(f"The {len(losses[::10])} batches with no boxes had a total loss of {sum(losses[::10]):g}.")


if __name__ == "__main__":
    main()
