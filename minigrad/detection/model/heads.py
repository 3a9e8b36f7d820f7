"""The three heads. They hold weights only: targets, losses and decoding are elsewhere."""

import numpy as np

import minigrad
import minigrad.functions as F
import minigrad.links as L
from minigrad import Variable, initializers

from .boxes import Array, image_indices
from .recipes import Recipe

ANCHOR_RATIOS = (0.5, 1.0, 2.0)
BOX_BINS = 7
MASK_BINS = 14
# The box head predicts its codes multiplied by these, which brings them near unit size.
BOX_CODE_WEIGHTS = np.array([10, 10, 5, 5], np.float32)


class ProposalHead(minigrad.Chain):
    """A logit, (N, anchors), and a box code, (N, anchors, 4), ordered by level, row, column and ratio."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        channels, weights = recipe.channels, initializers.Normal(0.01)
        with self.init_scope():
            self.conv = L.Convolution2D(channels, channels, 3, pad=1, initialW=weights)
            self.conf = L.Convolution2D(channels, len(ANCHOR_RATIOS), 1, initialW=weights)
            self.loc = L.Convolution2D(channels, 4 * len(ANCHOR_RATIOS), 1, initialW=weights)

    def forward(self, levels: list[Variable]) -> tuple[Variable, Variable]:
        hidden = [F.relu(self.conv(x)) for x in levels]
        logits = [self.conf(h).transpose(0, 2, 3, 1).reshape(len(h), -1) for h in hidden]
        codes = [self.loc(h).transpose(0, 2, 3, 1).reshape(len(h), -1, 4) for h in hidden]
        return F.concat(logits), F.concat(codes)


class BoxHead(minigrad.Chain):
    """For each box, logits, (R, classes), and a box code for each class, (R, classes, 4)."""

    def __init__(self, recipe: Recipe, classes: int) -> None:
        super().__init__()
        self.aligned = recipe.aligned
        with self.init_scope():
            self.fc1 = _linear(recipe.channels * BOX_BINS**2, recipe.box_hidden)
            self.fc2 = _linear(recipe.box_hidden, recipe.box_hidden)
            self.conf = _linear(recipe.box_hidden, classes)
            self.loc = _linear(recipe.box_hidden, 4 * classes)

    def forward(self, levels: list[Variable], boxes: list[Array]) -> tuple[Variable, Variable]:
        # Pooled values lie channels-last in memory, so flattening them in that order copies nothing.
        h = _pool(levels, boxes, BOX_BINS, self.aligned).transpose(0, 2, 3, 1)
        h = F.relu(self.fc2(F.relu(self.fc1(h))))
        logits = self.conf(h)
        return logits, self.loc(h).reshape(*logits.shape, 4)


class MaskHead(minigrad.Chain):
    """For each box, the logits of one class's mask, (R, 28, 28)."""

    def __init__(self, recipe: Recipe, classes: int) -> None:
        super().__init__()
        self.aligned = recipe.aligned
        channels, layers = recipe.channels, range(recipe.mask_convolutions)
        weights = initializers.HeNormal(fan_option="fan_out")
        with self.init_scope():
            self.convs = minigrad.ChainList(
                *(
                    L.Convolution2D(channels, channels, 3, pad=1, nobias=True, initialW=weights)
                    for _ in layers
                )
            )
            self.norms = minigrad.ChainList(
                *(L.GroupNormalization(recipe.mask_groups, channels) for _ in layers)
            )
            self.up = L.Deconvolution2D(
                channels, channels, 2, 2, initialW=weights, initial_bias=_uniform(4 * channels)
            )
            self.seg = L.Convolution2D(
                channels, classes, 1, initialW=weights, initial_bias=_uniform(channels)
            )

    def forward(self, levels: list[Variable], boxes: list[Array], labels: Array) -> Variable:
        h = _pool(levels, boxes, MASK_BINS, self.aligned)
        for conv, norm in zip(self.convs, self.norms):
            h = F.relu(norm(conv(h)))
        return self.seg(F.relu(self.up(h)))[np.arange(len(labels)), labels]


def _pool(levels: list[Variable], boxes: list[Array], bins: int, aligned: bool) -> Variable:
    maps = levels[:-1]  # The subsampled level serves the proposal network alone.
    scales = [0.25 / 2**i for i in range(len(maps))]
    rois, images = maps[0].device.send([np.concatenate(boxes), image_indices(boxes)])
    return F.roi_pyramid_align_2d(maps, rois, images, bins, scales, 2, aligned=aligned)


def _linear(inputs: int, outputs: int) -> L.Linear:
    return L.Linear(inputs, outputs, initialW=_uniform(inputs), initial_bias=_uniform(inputs))


def _uniform(fan_in: int) -> initializers.Initializer:
    """PyTorch's default, with which the reference recipe was set."""
    return initializers.Uniform(fan_in**-0.5)
