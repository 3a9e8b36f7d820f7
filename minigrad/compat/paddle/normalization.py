"""Paddle's batch and instance norms. The running variance is the biased one."""

from typing import Any

from minigrad._errors import bad_value, check_flags, integer, one_of, real
from minigrad.backends.devices import sum_dtype
from minigrad.backends.settings import config
from minigrad.engine import Tensor, Variable
from minigrad.functions._arguments import floats, on_device, shaped
from minigrad.functions.normalization import ops as norms
from minigrad.functions.normalization.running import Running
from minigrad.links import initializers
from minigrad.links.link import Link
from minigrad.links.parameter import Parameter

_FORMATS = ("NC", "NCL", "NCHW", "NCDHW", "NLC", "NHWC", "NDHWC")


@on_device("x", "running_mean", "running_var", "weight", "bias")
def batch_norm(
    x: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: "Tensor | None" = None,
    bias: "Tensor | None" = None,
    training: bool = False,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    data_format: str = "NCHW",
    use_global_stats: bool | None = None,
    name: str | None = None,
) -> Variable:
    """Normalize each channel by the running statistics if `use_global_stats`, and else by the batch's.

    None for that means `not training`. The batch's statistics update the running ones in place, to
    `momentum * running + (1 - momentum) * batch`. `data_format` says whether channels are second or last.
    """
    op = "batch_norm"
    check_flags(op, training=training, use_global_stats=use_global_stats is not None and use_global_stats)
    x = floats(op, "x", x)
    eps = real(op, "epsilon", epsilon, low=0)
    decay = real(op, "momentum", momentum, 0, 1)
    channel = _channel_axis(op, x, data_format, 2)
    vectors = {"weight": weight, "bias": bias, "running_mean": running_mean, "running_var": running_var}
    weight, bias, mean, var = _vectors(op, x.shape[channel], vectors, optional=2)
    axes = tuple(a for a in range(x.ndim) if a != channel)
    if (not training) if use_global_stats is None else use_global_stats:
        return norms.fixed_batch_normalization(x, weight, bias, mean.array, var.array, eps, axes)
    running = Running(mean.array, var.array, decay, unbiased=False)
    return norms.by_batch(op, x, weight, bias, eps, axes, running)


@on_device("x", "running_mean", "running_var", "weight", "bias")
def instance_norm(
    x: Tensor,
    running_mean: "Tensor | None" = None,
    running_var: "Tensor | None" = None,
    weight: "Tensor | None" = None,
    bias: "Tensor | None" = None,
    use_input_stats: bool = True,
    momentum: float = 0.9,
    eps: float = 1e-5,
    data_format: str = "NCHW",
    name: str | None = None,
) -> Variable:
    """Normalize each channel of each sample.

    Paddle ignores `data_format`, `use_input_stats` and the running statistics. Here they apply: running
    statistics move toward the batch's mean of each, or are used if `use_input_stats` is false.
    """
    op = "instance_norm"
    check_flags(op, use_input_stats=use_input_stats)
    x, eps, decay = floats(op, "x", x), real(op, "eps", eps, low=0), real(op, "momentum", momentum, 0, 1)
    channels_last = _channel_axis(op, x, data_format, 3) != 1
    if channels_last:
        x = x.transpose(0, -1, *range(1, x.ndim - 1))
    vectors = {"weight": weight, "bias": bias, "running_mean": running_mean, "running_var": running_var}
    weight, bias, *statistics = _vectors(op, x.shape[1], vectors, optional=4 if use_input_stats else 2)
    mean, var = (None if values is None else values.array for values in statistics)
    if use_input_stats:
        y = norms.by_sample(op, x, 1, weight, bias, eps, Running(mean, var, decay, unbiased=False))
    else:
        y = norms.fixed_batch_normalization(x, weight, bias, statistics[0].array, statistics[1].array, eps)
    return y.transpose(0, *range(2, x.ndim), 1) if channels_last else y


def _channel_axis(op: str, x: Variable, data_format: str, least: int) -> int:
    if not least <= x.ndim <= 5:
        raise bad_value(op, "x", f"have {least} to 5 axes", f"shape {x.shape}")
    return 1 if one_of(op, "data_format", data_format, _FORMATS)[1] == "C" else x.ndim - 1


def _vectors(op: str, channels: int, named: dict[str, Any], optional: int) -> list[Any]:
    """The arguments, checked to have one value for each channel. The first `optional` may be None."""
    return [
        None if value is None and i < optional else shaped(op, name, floats(op, name, value), (channels,))
        for i, (name, value) in enumerate(named.items())
    ]


def _parameter(attribute: Any, default: float, size: int) -> Parameter | None:
    if attribute is False:
        return None
    return Parameter(default if attribute is None or attribute is True else attribute, size)


class BatchNorm2D(Link):
    """`batch_norm` of a 4-D input, in training while `config.train` is true.

    Its state is `weight`, `bias`, `_mean` and `_variance`. `weight_attr` and `bias_attr` are initializers, or
    False for no such parameter.
    """

    _axes = 4
    _formats: tuple[str, ...] = ("NCHW", "NHWC")
    _mean: Any
    _variance: Any

    def __init__(
        self,
        num_features: int,
        momentum: float = 0.9,
        epsilon: float = 1e-5,
        weight_attr: Any = None,
        bias_attr: Any = None,
        data_format: str = "NCHW",
        use_global_stats: bool | None = None,
        name: str | None = None,
    ) -> None:
        check_flags(type(self).__name__, use_global_stats=use_global_stats is not None and use_global_stats)
        super().__init__()
        size = integer(type(self).__name__, "num_features", num_features, least=1)
        self.data_format = one_of(type(self).__name__, "data_format", data_format, self._formats)
        self.momentum, self.epsilon, self.use_global_stats = momentum, epsilon, use_global_stats
        with self.init_scope():
            self.weight, self.bias = _parameter(weight_attr, 1, size), _parameter(bias_attr, 0, size)
        for key, fill in (("_mean", initializers.Zero()), ("_variance", initializers.One())):
            self.add_persistent(key, initializers.generate_array(fill, size, dtype=sum_dtype(config.dtype)))

    def forward(self, input: Tensor) -> Variable:
        x = floats(type(self).__name__, "input", input, ndim=self._axes)
        settings = config.train, self.momentum, self.epsilon, self.data_format, self.use_global_stats
        return batch_norm(x, self._mean, self._variance, self.weight, self.bias, *settings)


class BatchNorm3D(BatchNorm2D):
    """`BatchNorm2D` for a 5-D input. "NCHW" stands for "NCDHW", and "NHWC" for "NDHWC"."""

    _axes = 5
    _formats = ("NCDHW", "NDHWC", "NCHW", "NHWC")

    def __init__(
        self,
        num_features: int,
        momentum: float = 0.9,
        epsilon: float = 1e-5,
        weight_attr: Any = None,
        bias_attr: Any = None,
        data_format: str = "NCDHW",
        use_global_stats: bool | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(
            num_features, momentum, epsilon, weight_attr, bias_attr, data_format, use_global_stats
        )


class InstanceNorm2D(Link):
    """`instance_norm` of a 4-D input. Its state is `scale` and `bias`, made as in `BatchNorm2D`."""

    def __init__(
        self,
        num_features: int,
        epsilon: float = 1e-5,
        momentum: float = 0.9,
        weight_attr: Any = None,
        bias_attr: Any = None,
        data_format: str = "NCHW",
        name: str | None = None,
    ) -> None:
        super().__init__()
        size = integer("InstanceNorm2D", "num_features", num_features, least=1)
        self.data_format = one_of("InstanceNorm2D", "data_format", data_format, ("NCHW", "NHWC"))
        self.epsilon, self.momentum = epsilon, momentum
        with self.init_scope():
            self.scale, self.bias = _parameter(weight_attr, 1, size), _parameter(bias_attr, 0, size)

    def forward(self, input: Tensor) -> Variable:
        x = floats("InstanceNorm2D", "input", input, ndim=4)
        return instance_norm(
            x, None, None, self.scale, self.bias, True, self.momentum, self.epsilon, self.data_format
        )
