"""Small Chainer programs. Run this file with Chainer 7.8.1 to record their results in chainer_programs.npz.

tests/compat/test_programs.py changes the imports, and nothing else, and expects the same results.
"""

import io
from pathlib import Path

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
from chainer import Chain, Variable, configuration, initializers, link, reporter, variable
from chainer.backends import cuda
from chainer.dataset import convert
from chainer.functions.array.broadcast import broadcast_to
from chainer.functions.connection import convolution_2d, embed_id, linear
from chainer.functions.normalization import batch_normalization
from chainer.links.connection.convolution_2d import Convolution2D
from chainer.utils import argument, conv_nd, type_check

PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def run(name):
    np.random.seed(0)
    return {f"{name}:{key}": np.array(chainer.as_array(value)) for key, value in PROGRAMS[name]()}


def randn(*shape):
    return np.random.randn(*shape).astype(chainer.get_dtype())


def saved(prefix, obj):
    file = io.BytesIO()
    chainer.serializers.save_npz(file, obj)
    file.seek(0)
    return [(f"{prefix}/{key}", array) for key, array in np.load(file).items()]


@program
def initial_values():
    names = "Normal LeCunNormal GlorotNormal HeNormal Uniform LeCunUniform GlorotUniform HeUniform Orthogonal"
    for name in names.split():
        kind = getattr(initializers, name)
        yield name, chainer.Parameter(kind(), (4, 3, 2))
        yield f"{name} tall", chainer.Parameter(kind(0.7, np.float64), (5, 2))
        yield f"{name} rng", chainer.Parameter(kind(rng=np.random.RandomState(1)), (2, 2))
    yield "fan_out", chainer.Parameter(initializers.HeNormal(fan_option="fan_out"), (4, 3, 2))
    yield "Identity", chainer.Parameter(initializers.Identity(2), (2, 2))
    yield "Zero", chainer.Parameter(chainer.initializers.constant.Zero(), 2)
    yield "fans", chainer.initializer.get_fans((4, 3, 2, 5))


@program
def layers():
    noise = initializers.Normal
    cases = [
        (L.Linear(6, 4, initial_bias=noise()), (2, 3, 2)),
        (L.Linear(4, initial_bias=noise()), (2, 5)),
        (L.Convolution1D(None, 4, 3, 2, 1, False, None, noise(), True, 2, 2), (2, 4, 8)),
        (L.Convolution2D(2, 3, 3, 2, 1, initial_bias=noise()), (2, 2, 5, 4)),
        (L.Convolution3D(2, 3, (1, 2, 3), 1, 1, True), (1, 2, 2, 3, 3)),
        (L.ConvolutionND(2, 3, 2), (1, 2, 3, 3)),
        (L.DilatedConvolution2D(2, 3, 3, 1, 2, 2, False, noise(), 0.5), (1, 2, 5, 5)),
        (L.Deconvolution1D(4, 2, 3, 2, 1, False, (8,), None, noise(), 1, 2), (2, 4, 4)),
        (L.Deconvolution2D(3, 4, stride=2, pad=1), (1, 2, 3, 3)),
        (L.Deconvolution3D(None, 2, 2, 2), (1, 2, 1, 2, 2)),
        (L.DeconvolutionND(1, 2, 3, 2, dilate=2), (1, 2, 4)),
        (L.BatchNormalization(axis=(0, 2), initial_gamma=noise(1), initial_beta=noise()), (4, 3, 2)),
        (L.BatchNormalization((3, 2), 0.5, use_beta=False, initial_avg_var=2), (4, 3, 2)),
        (L.GroupNormalization(2, initial_gamma=noise(1), initial_beta=noise()), (2, 4, 3)),
        (L.LayerNormalization(initial_gamma=noise(1), initial_beta=noise()), (2, 5)),
        (L.Scale(1, (3,), bias_term=True), (2, 3, 2)),
        (L.Bias(0, (2, 3)), (2, 3, 2)),
        (L.EmbedID(5, 3, ignore_label=-1), None),
    ]
    for i, (layer, shape) in enumerate(cases):
        y = layer(np.int32([[4, -1], [4, 0]]) if shape is None else Variable(randn(*shape)))
        layer.cleargrads()
        F.sum(y * randn(*y.shape)).backward()
        yield f"{i}", y
        yield from saved(f"{i}", layer)
        yield from ((f"{i}{path} grad", param.grad) for path, param in layer.namedparams())


@program
def containers():
    a, b, c, d, e = (L.Linear(2, 2) for _ in range(5))
    model = chainer.Sequential(a, F.tanh, b, F.tanh, c, d)
    yield from saved("plain", model)
    model.insert(3, e)
    del model[0]
    yield from saved("edited", model)
    yield from saved("late", chainer.Sequential(F.tanh, F.tanh, a, b, c, d, e))
    yield from saved("repeated", L.Linear(2, 2).repeat(3))
    yield "y", chainer.Sequential(model, lambda h: (h, h + 1), F.maximum).flatten()(randn(3, 2))

    old = chainer.Link(W=(2, 3), v=(4, np.float64))
    old.add_param("u", 2, initializer=1)
    tree = Chain(fc=L.Linear(3, 2), old=old)
    tree.add_link("rest", chainer.ChainList(L.Convolution2D(3, 4, 3, pad=1), L.BatchNormalization(4)))
    yield from saved("tree", tree)
    yield "paths", [path for path, _ in tree.namedlinks()] + [path for path, _ in tree.namedparams()]
    yield "count", tree.count_params()
    yield "text", str(tree)
    yield "variable", [text(Variable(np.float32([[1, 2]]), name="x")) for text in (str, repr)]


@program
def batches():
    for i, options in enumerate([{}, {"repeat": False}, {"shuffle": False}, {"order_sampler": backwards}]):
        for size in (2, 5, 12):
            iterator = chainer.iterators.SerialIterator(range(5), size, **options)
            rows = []
            for _, batch in zip(range(6), iterator):
                rows += [*batch, iterator.epoch, iterator.is_new_epoch, iterator.current_position]
                rows += [iterator.epoch_detail, iterator.previous_epoch_detail]
            yield f"{i} {size}", rows
            yield from saved(f"{i} {size}", iterator)
    examples = [(randn(2, 1), 3, np.int32(1)), (randn(1, 3), 4, np.int32(2))]
    yield from enumerate(convert.concat_examples(examples, -1, (9, None, None)))
    yield from chainer.dataset.concat_examples([{"x": randn(2), "t": 0.5}] * 2).items()


def backwards(order, position):
    return np.roll(order[::-1], position)


@program
def classifier():
    data = list(zip(randn(10, 4), np.random.randint(0, 3, 10).astype(np.int32)))
    model = L.Classifier(chainer.Sequential(L.Linear(5), F.relu, L.Linear(3)))
    optimizer = chainer.optimizers.MomentumSGD(0.1).setup(model)
    iterator = chainer.iterators.SerialIterator(data, 4)
    watcher = chainer.Reporter()
    watcher.add_observers("main", model.namedlinks())
    while iterator.epoch < 2:
        with watcher.scope({}):
            optimizer.update(model, *chainer.dataset.concat_examples(iterator.next()))
            yield from ((f"{optimizer.t} {key}", value) for key, value in watcher.observation.items())
    yield from saved("model", model)


class ApplyMask(chainer.function.Function):
    def check_type_forward(self, in_types):
        type_check.expect(in_types.size() == 2)
        x, y = in_types
        type_check.expect(x.dtype.kind == "f", x.shape == y.shape, type_check.eval(x.ndim) == 1)

    def forward_cpu(self, inputs):
        self.retain_inputs((1,))
        self.retain_outputs((0,))
        return np.exp(inputs[0]) * inputs[1], chainer.utils.force_array(inputs[0].sum())

    def backward_cpu(self, inputs, grads):
        assert inputs[0] is None and grads[1] is None and self.inputs[0].shape == (3,)
        return grads[0] * self.output_data[0], grads[0] * self.output_data[0] / inputs[1]


class Cube(chainer.function_node.FunctionNode):
    def check_type_forward(self, in_types):
        type_check._argname(in_types, ("x",))

    def forward(self, inputs):
        self.retain_inputs((0,))
        return (cuda.get_array_module(*inputs).power(inputs[0], 3),)

    def backward(self, indexes, grads):
        return (3 * self.get_retained_inputs()[0] ** 2 * grads[0],)


@program
def custom_ops():
    x, y = Variable(randn(3)), Variable(randn(3))
    apply_mask, total = ApplyMask()(Cube().apply((x,))[0], y)
    F.sum(apply_mask).backward()
    yield from enumerate([apply_mask, total, x.grad, y.grad])
    for size, cover_all in [(7, False), (8, True)]:
        yield f"conv {size}", chainer.utils.conv.get_conv_outsize(size, 3, 2, 1, cover_all, 2)
        yield f"deconv {size}", chainer.utils.get_deconv_outsize(size, 3, 2, 1, cover_all, 2)
    yield "tuple", conv_nd.as_tuple(3, 2)


def spectrally_normalized(layer):
    """One step of power iteration, as in Miyato et al., 2018."""
    matrix = layer.W.reshape(layer.W.shape[0], -1)
    xp = chainer.backend.get_array_module(matrix)
    v = layer.u.dot(matrix.data)
    v /= xp.linalg.norm(v)
    u = v.dot(matrix.data.T)
    u /= xp.linalg.norm(u)
    if chainer.config.train:
        layer.u[:] = u
    sigma = F.sum(linear.linear(u, matrix.T) * v)
    return layer.W / broadcast_to(sigma.reshape([1] * layer.W.ndim), layer.W.shape)


class SpectralConvolution(Convolution2D):
    def __init__(self, *args):
        super().__init__(*args, initialW=initializers.GlorotUniform(2**0.5))
        self.u = randn(1, self.out_channels)
        self.register_persistent("u")

    def _initialize_params(self, channels):
        super()._initialize_params(channels)
        with self.init_scope():
            self.gain = chainer.Parameter(np.linalg.norm(self.W.data), (1, 1, 1, 1))

    def __call__(self, x):
        if self.W.data is None:
            self._initialize_params(x.shape[1])
        W = broadcast_to(self.gain, self.W.shape) * spectrally_normalized(self)
        return convolution_2d.convolution_2d(x, W, self.b, self.stride, self.pad)


class SpectralLinear(L.Linear):
    """The other way to do it: a computed weight takes the parameter's place during the forward."""

    def __init__(self, *args):
        super().__init__(*args)
        self.add_persistent("u", randn(1, self.out_size))

    def forward(self, x):
        W, self.W = self.W, spectrally_normalized(self)
        y = super().forward(x)
        self.W = W
        return y


class SpectralEmbedding(link.Link):
    def __init__(self, count, size):
        super().__init__()
        with self.init_scope():
            self.W = variable.Parameter(initializers._get_initializer(None), (count, size))
        self.add_persistent("u", randn(1, count))

    def __call__(self, labels):
        return embed_id.embed_id(labels, spectrally_normalized(self), ignore_label=None)


class ConditionalNorm(Chain):
    def __init__(self, size, classes):
        super().__init__(gains=L.EmbedID(classes, size, initialW=1), shifts=L.EmbedID(classes, size, 0))
        self.add_persistent("mean", np.zeros(size, chainer.get_dtype()))
        self.add_persistent("var", np.ones(size, chainer.get_dtype()))

    def __call__(self, x, labels, **kwargs):
        argument.check_unexpected_kwargs(kwargs, test="use config.train")
        (eps,) = argument.parse_kwargs(kwargs, ("eps", 2e-5))
        with cuda.get_device_from_id(self._device_id):
            one, zero = (Variable(self.xp.full(len(self.mean), n, x.dtype)) for n in (1, 0))
        if configuration.config.train:
            h = F.batch_normalization(x, one, zero, eps=eps, running_mean=self.mean, running_var=self.var)
        else:
            mean, var = Variable(self.mean), Variable(self.var)
            h = batch_normalization.fixed_batch_normalization(x, one, zero, mean, var, eps)
        gains, shifts = (F.reshape(e(labels), [*x.shape[:2], 1, 1]) for e in (self.gains, self.shifts))
        return F.broadcast_to(gains, h.shape) * h + F.broadcast_to(shifts, h.shape)


class Generator(Chain):
    def __init__(self):
        super().__init__()
        w = chainer.initializers.Normal(0.2)
        with self.init_scope():
            self.fc = L.Linear(5, 24, True, w)
            self.bn = L.BatchNormalization(24)
            self.up = L.Deconvolution2D(6, 4, 4, 2, 1, True, initialW=w)
            self.norm = ConditionalNorm(4, 3)
            self.out = L.Convolution2D(4, 3, 3, 1, 1, initialW=w)

    def __call__(self, z, labels):
        h = F.reshape(F.relu(self.bn(self.fc(z))), (len(z), 6, 2, 2))
        h = F.relu(self.norm(self.up(h), labels))
        h = F.unpooling_2d(h, 2, 2, 0, outsize=(8, 8))
        h = h * F.broadcast_to(1.0 / F.sqrt(F.mean(h * h, axis=1, keepdims=True) + 1e-3), h.shape)
        return F.tanh(self.out(np.sqrt(2.0) * h))


class Critic(Chain):
    def __init__(self, conv, dense, norm):
        super().__init__(first=conv(3, 4, 3, 1, 1), second=conv(None, 6, 4, 2, 1), fc=dense(7, 1))
        with self.init_scope():
            self.norm = norm
            self.classes = SpectralEmbedding(3, 7)

    def __call__(self, x, labels):
        h = F.leaky_relu(self.first(x + 0.01 * self.xp.random.randn(*x.shape)))
        h = F.average_pooling_2d(F.leaky_relu(self.second(self.norm(h))), 2)
        spread = F.mean(F.sqrt(F.mean((h - F.mean(h, axis=0, keepdims=True)) ** 2, axis=0) + 1e-8))
        h = F.sum(F.concat([h, F.broadcast_to(spread, (len(h), 1, 2, 2))]), axis=(2, 3))
        return self.fc(h) + F.sum(self.classes(labels) * h, axis=1, keepdims=True)


def train_gan(make_critic, critic_loss):
    # In float64, since Adam turns the rounding noise of a gradient near 0 into a whole step.
    with chainer.using_config("dtype", np.dtype(np.float64)), chainer.Reporter().scope(seen := {}):
        generator, critic = Generator(), make_critic()
        critic(randn(4, 3, 8, 8), np.int32([0] * 4))  # Chainer trains no parameter that is added after setup.
        average = generator.copy("copy")
        optimizers = [chainer.optimizers.Adam(0.01, 0.5, 0.9, 1e-6).setup(m) for m in (generator, critic)]
        for step in range(3):
            real, labels = Variable(randn(4, 3, 8, 8)), np.int32([0, 1, 2, 1])
            fake = generator(Variable(randn(4, 5, 1, 1)), labels)
            optimizers[0].update(lambda x, t: F.mean(F.softplus(-critic(x, t))), fake, labels)
            fake.unchain_backward()
            loss = critic_loss(lambda x, t=labels: critic(x, t), real, fake)
            critic.cleargrads()
            loss.backward()
            optimizers[1].update()
            reporter.report({f"loss {step}": loss})
        average.copyparams(generator)
        with chainer.using_config("train", False), chainer.no_backprop_mode():
            seen["sample"] = average(randn(2, 5), labels[:2])
    return [*seen.items(), *saved("generator", average), *saved("critic", critic)]


@program
def dcgan():
    def loss(critic, real, fake):
        return F.sum(F.softplus(-critic(real))) / len(real) + F.mean(F.softplus(critic(fake)))

    return train_gan(
        lambda: Critic(L.Convolution2D, L.Linear, L.BatchNormalization(4, use_gamma=False)), loss
    )


@program
def wgan_gp():
    def loss(critic, real, fake):
        share = np.random.uniform(size=len(real))[:, None, None, None]
        between = share * real + (1.0 - share) * fake
        (slope,) = chainer.grad([critic(between)], [between], enable_double_backprop=True)
        length = F.sqrt(F.batch_l2_norm_squared(slope))
        return F.mean(critic(fake) - critic(real)) + 10 * F.mean_squared_error(length, np.ones(len(real)))

    return train_gan(lambda: Critic(L.Convolution2D, L.Linear, F.identity), loss)


@program
def spectral_gan():
    def loss(critic, real, fake):
        return F.mean(F.relu(1.0 - critic(real))) + F.mean(F.relu(1.0 + critic(fake)))

    return train_gan(lambda: Critic(SpectralConvolution, SpectralLinear, F.dropout), loss)


if __name__ == "__main__":
    results = {key: array for name in PROGRAMS for key, array in run(name).items()}
    np.savez_compressed(Path(__file__).with_name("chainer_programs.npz"), **results)
