"""The three heads. Their targets and losses are elsewhere."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

import minigrad
import minigrad.functions as F
import minigrad.links as L
from minigrad import Variable, cuda, initializers
from minigrad._errors import check_flags

from .boxes import Array, image_indices
from .proposals import make_anchors, propose
from .recipes import ANCHOR_RATIOS

BOX_BINS = 7
MASK_BINS = 14
FINE_MASK_BINS = 16
# The box head predicts its codes multiplied by these, which brings them near unit size.
BOX_CODE_WEIGHTS = np.array([10, 10, 5, 5], np.float32)


class FirstStage(NamedTuple):
    levels: list[Variable]
    anchors: list[Array]  # by level
    logits: Variable
    codes: Variable
    proposals: list[Array]  # by image


class ProposalHead(minigrad.Chain):
    """The region proposal network, with an anchor for each of `ratios` (height over width) at every cell.

    Called on a pyramid's levels, it gives a logit, (N, anchors), and a box code, (N, anchors, 4), ordered by
    level, row, column and ratio. A code is the centre's shift in y and x, in units of the anchor's sides, and
    the logarithms of the ratios of the sides.
    """

    _ratios: tuple[float, ...] = ANCHOR_RATIOS  # for a head that was pickled without them

    def __init__(self, channels: int, *, ratios: Sequence[float] = ANCHOR_RATIOS) -> None:
        super().__init__()
        self._ratios = tuple(ratios)
        weights = initializers.Normal(0.01)
        with self.init_scope():
            self.conv = L.Convolution2D(channels, channels, 3, pad=1, initialW=weights)
            self.conf = L.Convolution2D(channels, len(ratios), 1, initialW=weights)
            self.loc = L.Convolution2D(channels, 4 * len(ratios), 1, initialW=weights)

    def forward(self, levels: list[Variable]) -> tuple[Variable, Variable]:
        hidden = [F.fused_convolution_2d(x, self.conv.W, self.conv.b, pad=1, slope=0) for x in levels]
        if self.xp is not np:  # On a GPU, one copy of all cells into a column costs less than the launches.
            columns = [h.transpose(0, 2, 3, 1).reshape(len(h), -1, 1, h.shape[1]) for h in hidden]
            h = F.concat(columns).transpose(0, 3, 1, 2)
            logit, code = (layer(h).transpose(0, 2, 3, 1) for layer in (self.conf, self.loc))
            return logit.reshape(len(h), -1), code.reshape(len(h), -1, 4)
        logits = [self.conf(h).transpose(0, 2, 3, 1).reshape(len(h), -1) for h in hidden]
        codes = [self.loc(h).transpose(0, 2, 3, 1).reshape(len(h), -1, 4) for h in hidden]
        return F.concat(logits), F.concat(codes)

    def propose(
        self,
        levels: list[Variable],
        image_size: tuple[int, ...],
        anchor_sizes: Sequence[int],
        *,
        per_level: int = 1000,
        total: int = 1000,
    ) -> FirstStage:
        """The best `total` boxes of each image, after NMS among the best `per_level` of each level.

        `image_size` is the images' height and width, before they were padded to multiples of 32, and
        `anchor_sizes` has a side for each level. The result's `proposals` has an array of (y1, x1, y2, x2)
        for each image, and its `anchors` one for each level, on the host. `logits` and `codes` are as above.
        """
        if len(anchor_sizes) != len(levels):
            raise ValueError(
                f"ProposalHead: anchor_sizes must be {len(levels)}, one for each level, got {anchor_sizes}"
            )
        padded = tuple(n + -n % 32 for n in image_size)
        anchors = make_anchors(padded, [x.shape[2:] for x in levels], anchor_sizes, self._ratios)
        logits, codes = self(levels)
        proposals = [
            propose(anchors, image_logits, image_codes, image_size, per_level, total, self.device)
            for image_logits, image_codes in zip(*cuda.to_cpu([logits.array, codes.array]))
        ]
        return FirstStage(levels, anchors, logits, codes, proposals)


class BoxHead(minigrad.Chain):
    """The box head, which classifies and refines boxes. `classes` counts the background too.

    Called on levels and boxes, as `pool_boxes` is, it gives logits, (R, classes), and a box code for each
    class, (R, classes, 4). The codes are those of `ProposalHead`, multiplied by 10, 10, 5 and 5.
    """

    def __init__(self, channels: int, classes: int, *, hidden: int = 512, aligned: bool = True) -> None:
        check_flags(type(self).__name__, aligned=aligned)
        super().__init__()
        self.aligned = aligned
        with self.init_scope():
            self.fc1 = _linear(channels * BOX_BINS**2, hidden)
            self.fc2 = _linear(hidden, hidden)
            self.conf = _linear(hidden, classes)
            self.loc = _linear(hidden, 4 * classes)

    def forward(self, levels: list[Variable], boxes: list[Array]) -> tuple[Variable, Variable]:
        # Pooled values lie channels-last in memory, so flattening them in that order copies nothing.
        h = pool_boxes(levels, boxes, BOX_BINS, aligned=self.aligned).transpose(0, 2, 3, 1)
        h = F.relu(self.fc2(F.relu(self.fc1(h))))
        logits = self.conf(h)
        return logits, self.loc(h).reshape(*logits.shape, 4)


class MaskHead(minigrad.Chain):
    """The mask head: convolutions with group norm, and then a transposed convolution.

    Called on levels and boxes, as `pool_boxes` is, and on each box's class, (R,), it gives the logits of
    that class's mask over the box, (R, 28, 28). `groups=0` leaves the norms out.
    """

    def __init__(
        self, channels: int, classes: int, *, convolutions: int = 4, groups: int = 16, aligned: bool = True
    ) -> None:
        check_flags(type(self).__name__, aligned=aligned)
        super().__init__()
        self.aligned = aligned
        layers = range(convolutions)
        weights = initializers.HeNormal(fan_option="fan_out")
        with self.init_scope():
            conv = partial(L.Convolution2D, channels, channels, 3, pad=1, nobias=groups > 0, initialW=weights)
            self.convs = minigrad.ChainList(*(conv() for _ in layers))
            self.norms = minigrad.ChainList(
                *(L.GroupNormalization(groups, channels) for _ in layers if groups)
            )
            self.up = L.Deconvolution2D(
                channels, channels, 2, 2, initialW=weights, initial_bias=_uniform(4 * channels)
            )
            self.seg = L.Convolution2D(
                channels, classes, 1, initialW=weights, initial_bias=_uniform(channels)
            )

    def forward(self, levels: list[Variable], boxes: list[Array], labels: Array) -> Variable:
        h = pool_boxes(levels, boxes, MASK_BINS, aligned=self.aligned)
        for i, conv in enumerate(self.convs):
            h = F.relu(self.norms[i](conv(h)) if len(self.norms) else conv(h))
        return self.seg(F.relu(self.up(h)))[np.arange(len(labels)), labels]


class FineMaskHead(minigrad.Chain):
    """A `MaskHead` that returns (R, 32, 32). It has one more convolution, with few channels, at that size."""

    def __init__(self, channels: int, classes: int, *, convolutions: int, groups: int) -> None:
        super().__init__()
        layers, weights = range(convolutions), initializers.HeNormal()
        half, quarter = channels // 2, channels // 4
        with self.init_scope():
            conv = partial(L.Convolution2D, channels, channels, 3, pad=1, nobias=True, initialW=weights)
            self.convs = minigrad.ChainList(*(conv() for _ in layers))
            self.norms = minigrad.ChainList(*(L.GroupNormalization(groups, channels) for _ in layers))
            self.up = L.Deconvolution2D(channels, half, 2, 2, initialW=initializers.Normal(channels**-0.5))
            self.fine = L.Convolution2D(half, quarter, 3, pad=1, initialW=weights)
            self.seg = L.Convolution2D(quarter, classes, 1, initialW=initializers.Normal(0.1))

    def forward(self, levels: list[Variable], boxes: list[Array], labels: Array) -> Variable:
        h = pool_boxes(levels, boxes, FINE_MASK_BINS)
        for conv, norm in zip(self.convs, self.norms):
            h = F.relu(norm(conv(h)))
        h = F.fused_convolution_2d(F.relu(self.up(h)), self.fine.W, self.fine.b, pad=1, slope=0)
        return self.seg(h)[np.arange(len(labels)), labels]


def pool_boxes(levels: list[Variable], boxes: list[Array], bins: int, *, aligned: bool = True) -> Variable:
    """Each box's features, (R, channels, bins, bins), by RoIAlign on the pyramid level for its size.

    `levels` are a `FeaturePyramid`'s. `boxes` has a host array of (y1, x1, y2, x2) for each image, in pixels.
    `aligned=False` is half a cell off, as in torchvision's Mask R-CNN.
    """
    check_flags("pool_boxes", aligned=aligned)
    maps = levels[:-1]  # The subsampled level serves the proposal network alone.
    scales = [0.25 / 2**i for i in range(len(maps))]
    rois, images = maps[0].device.send([np.concatenate(boxes), image_indices(boxes)])
    return F.roi_pyramid_align_2d(maps, rois, images, bins, scales, 2, aligned=aligned)


def _linear(inputs: int, outputs: int) -> L.Linear:
    return L.Linear(inputs, outputs, initialW=_uniform(inputs), initial_bias=_uniform(inputs))


def _uniform(fan_in: int) -> initializers.Initializer:
    """PyTorch's default initializer, with which the reference recipe was set."""
    return initializers.Uniform(fan_in**-0.5)
