"""A ResNet and the feature pyramid on top of it."""

from collections.abc import Sequence

import minigrad
import minigrad.functions as F
import minigrad.links as L
from minigrad import Variable, initializers

from .boxes import Array
from .recipes import Recipe

NORM_EPS = 1e-5


class ConvNorm(minigrad.Chain):
    def __init__(self, inputs: int, outputs: int, ksize: int, stride: int, frozen_norm: bool) -> None:
        super().__init__()
        self.frozen_norm = frozen_norm
        weights = initializers.HeNormal(fan_option="fan_out")
        with self.init_scope():
            self.conv = L.Convolution2D(
                inputs, outputs, ksize, stride, ksize // 2, nobias=True, initialW=weights
            )
            self.bn = L.BatchNormalization(outputs, eps=NORM_EPS)
        for param in self.bn.params():
            param.requires_grad = not frozen_norm

    def forward(self, x: Variable | Array, residual: Variable | None = None, relu: bool = False) -> Variable:
        conv, bn = self.conv, self.bn
        if minigrad.config.train and not self.frozen_norm:
            y = bn(conv(x)) if residual is None else bn(conv(x)) + residual
            return F.relu(y) if relu else y
        # With fixed statistics, the norm is a scale and a bias, fused into the convolution.
        scale = bn.gamma * (minigrad.as_variable(bn.avg_var) + bn.eps) ** -0.5
        epilogue = {"scale": scale, "residual": residual, "slope": 0 if relu else None}
        return F.fused_convolution_2d(
            x, conv.W, bn.beta - scale * bn.avg_mean, conv.stride, conv.pad, **epilogue
        )


class Block(minigrad.Chain):
    def __init__(self, inputs: int, outputs: int, stride: int, frozen_norm: bool) -> None:
        super().__init__()
        with self.init_scope():
            self.first = ConvNorm(inputs, outputs, 3, stride, frozen_norm)
            self.second = ConvNorm(outputs, outputs, 3, 1, frozen_norm)
            self.shortcut = ConvNorm(inputs, outputs, 1, stride, frozen_norm) if stride > 1 else None

    def forward(self, x: Variable) -> Variable:
        shortcut = x if self.shortcut is None else self.shortcut(x)
        return self.second(self.first(x, relu=True), shortcut, relu=True)


class Bottleneck(minigrad.Chain):
    def __init__(self, inputs: int, outputs: int, stride: int, frozen_norm: bool) -> None:
        super().__init__()
        with self.init_scope():
            self.first = ConvNorm(inputs, outputs // 4, 1, 1, frozen_norm)
            self.second = ConvNorm(outputs // 4, outputs // 4, 3, stride, frozen_norm)
            self.third = ConvNorm(outputs // 4, outputs, 1, 1, frozen_norm)
            self.shortcut = ConvNorm(inputs, outputs, 1, stride, frozen_norm) if inputs != outputs else None

    def forward(self, x: Variable) -> Variable:
        shortcut = x if self.shortcut is None else self.shortcut(x)
        return self.third(self.second(self.first(x, relu=True), relu=True), shortcut, relu=True)


class ResNet(minigrad.Chain):
    """A ResNet that returns each stage's feature map, at strides 4, 8, 16 and 32."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        widths, frozen = recipe.widths, recipe.pretrained
        block, inputs = (Bottleneck, widths[0] // 4) if recipe.bottleneck else (Block, widths[0])
        counts = [recipe.blocks] * len(widths) if isinstance(recipe.blocks, int) else recipe.blocks
        with self.init_scope():
            self.stem = ConvNorm(3, inputs, 7, 2, frozen)
            self.stages = minigrad.ChainList()
        self.stem.conv.W.requires_grad = not frozen
        for i, (width, count) in enumerate(zip(widths, counts)):
            first = block(widths[i - 1], width, 2, frozen) if i else block(inputs, width, 1, frozen)
            rest = [block(width, width, 1, frozen) for _ in range(count - 1)]
            self.stages.append(minigrad.ChainList(first, *rest))
        for param in () if recipe.train_last_stage else self.stages[-1].params():
            param.requires_grad = False

    def forward(self, images: Array) -> list[Variable]:
        x = F.max_pooling_2d(self.stem(images, relu=True), 3, stride=2, pad=1, cover_all=False)
        maps = []
        for stage in self.stages:
            for block in stage:
                x = block(x)
            maps.append(x)
        return maps


class FeaturePyramid(minigrad.Chain):
    """A feature pyramid network (FPN), which adds to each of a backbone's maps the coarser ones.

    It is called on a list of maps at strides 4, 8, 16 and so on, which have `in_channels` channels. It gives
    the levels: a map of `channels` channels for each, and then a subsampled one for the proposal network.
    """

    def __init__(self, in_channels: Sequence[int], channels: int) -> None:
        super().__init__()
        weights = initializers.LeCunUniform()
        with self.init_scope():
            self.inner = minigrad.ChainList(
                *(L.Convolution2D(n, channels, 1, initialW=weights) for n in in_channels)
            )
            self.outer = minigrad.ChainList(
                *(L.Convolution2D(channels, channels, 3, pad=1, initialW=weights) for _ in in_channels)
            )

    def forward(self, maps: list[Variable]) -> list[Variable]:
        if len(maps) != len(self.inner):
            raise ValueError(
                f"FeaturePyramid: maps must be {len(self.inner)}, as in_channels are, got {len(maps)}"
            )
        merged = [inner(x) for inner, x in zip(self.inner, maps)]
        for i in reversed(range(len(merged) - 1)):
            merged[i] = merged[i] + F.unpooling_2d(merged[i + 1], 2, outsize=merged[i].shape[2:])
        levels = [outer(x) for outer, x in zip(self.outer, merged)]
        return [*levels, levels[-1][:, :, ::2, ::2]]
