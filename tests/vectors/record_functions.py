"""Records the results and signatures of Chainer's functions, for test_chainer_functions.py.

Run it with Chainer 7.8.1, which needs numpy 1.23.5 and setuptools 59.8:

    python tests/vectors/record_functions.py
"""

import inspect
import json
import re
import warnings
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parent

# Each is an expression in F, np and the names of `inputs`.
CASES = """
F.relu(ties)
F.leaky_relu(ties)
F.leaky_relu(ties, -0.5)
F.leaky_relu(ties, 0)
F.elu(ties, 0.7)
F.prelu(ties, b[0])
F.prelu(x, a)
F.local_response_normalization(x)
F.local_response_normalization(a, 2, 1, 0.5, 0.6)
F.upsampling_2d(*F.max_pooling_2d(x, 2, return_indices=True), 2)
F.upsampling_2d(*F.max_pooling_2d(x, 3, 2, 1, return_indices=True), 3, 2, 1, (4, 5))
F.einsum("ij,kj", a, b)
F.einsum("...jk,ij,ij->k...", x, a, b)
F.einsum("ii", a[:, :3])
F.softplus(a)
F.softplus(a * 15, 2)
F.tanh(a)
F.sigmoid(a)
F.softmax(x)
F.log_softmax(x, -1)
F.identity(a, b)
F.dropout(x)
F.dropout(a, 0.2, return_mask=True)
F.dropout(a, mask=b.array)
F.gaussian(a, b, return_eps=True)
F.gaussian(a, b, eps=p.array)
F.exp(a)
F.log(p)
F.log1p(p)
F.sqrt(p)
F.square(a)
F.absolute(ties)
F.sin(a)
F.cos(a)
F.arctan2(a, b)
F.clip(ties, -1.0, 0.0)
F.maximum(ties, ties[0])
F.minimum(ties, ties[0])
F.where(mask, a, b)
F.cast(a, "float64")
F.sum(x, (0, -1), True)
F.mean(x, (2, 3))
F.average(a, 1, p[0], True)
F.average(a, weights=p)
F.max(ties)
F.max(ties, 1, True)
F.min(ties, 0)
F.min(x, (0, -1))
F.argmax(ties)
F.argmax(ties, -1)
F.argmin(ties, 0)
F.logsumexp(a * 100, 1)
F.logsumexp(x)
F.matmul(a, b, True)
F.batch_matmul(a, b, transb=True)
F.batch_matmul(x[0], x[1], True)
F.linear(x[..., :4], a, b[:, 0], 3)
F.normalize(x)
F.normalize(a * mask[:, :1], 0.1, (1,))
F.batch_l2_norm_squared(x)
F.bias(x, a[:, 0])
F.scale(x, a.T[:2], 0)
F.reshape(x, (5, -1))
F.transpose(x, (1, 3, 0, 2))
F.swapaxes(x, 0, -1)
F.rollaxis(x, 3, 1)
F.expand_dims(a, -1)
F.squeeze(x[:1, :, :1])
F.flatten(a.T)
F.broadcast_to(a, (2, 3, 4))
F.sum_to(x, (3, 1, 5))
F.concat([a, b])
F.stack([a, b], -1)
F.stack([t, t])
F.vstack([a[0], b[0]])
F.hstack([a, b])
F.hstack([a[0], b[0]])
F.split_axis(a, 2, 1)
F.split_axis(a, np.array([0, 1, 3]), -1)
F.split_axis(a, 1, 0, False)
F.separate(a, 1)
F.tile(a, (2, 1, 2))
F.repeat(a, 2)
F.repeat(a, (1, 0, 2), 0)
F.pad(a, 1, "constant")
F.pad(a, ((0, 1), (2, 0)), "constant", constant_values=3)
F.pad(a.array, (1, 5), "reflect")
F.pad(a.array, 2, "median")
F.depth2space(x.transpose(0, 2, 1, 3), 2)
F.space2depth(x[..., :4], 2)
F.get_item(x, (1, None, slice(None, None, -2), Ellipsis, [0, 4, 0]))
F.get_item(a, [slice(1, None), 0])
a[mask]
F.scatter_add(a, [0, 2, 0], b)
F.select_item(a, t)
F.embed_id(t, a.T)
F.embed_id(labels, a, -1)
F.forget(lambda u, v: (F.tanh(u) * p, u * v), a, b)
F.max_pooling_2d(x, 3, 2, 1)
F.max_pooling_2d(ties[None, None], 2, 1, 1, False, True)
F.max_pooling_nd(x[0], 2, return_indices=True)
F.max_pooling_nd(F.stack([ties, ties[::-1]])[None, None], 2, 1, return_indices=True)
F.max_pooling_nd(x[None], (2, 3, 2), 2, (0, 1, 1))
F.average_pooling_2d(x, 3, 2, 1)
F.average_pooling_2d(x, (4, 5))
F.average_pooling_nd(x[0], 2, 1, 1)
F.average_pooling_nd(x[None], 3, 2, 1, None)
F.unpooling_2d(x[:1, :1], 2)
F.unpooling_2d(x[:1, :1], 2, 2, 0, (8, 10))
F.unpooling_2d(x[:1, :1], 3, 2, 1, cover_all=False)
F.resize_images(x[:, :1], (7, 3))
F.resize_images(x, (1, 1))
F.resize_images(x[:, :, :1, :1], (2, 3))
F.resize_images(x[:, :1], (3, 9), align_corners=False)
F.resize_images(x[:, :1], (6, 3), mode="nearest")
F.resize_images(x[:1, :1, :1, :2], (2, 98), mode="nearest")
F.dilated_convolution_2d(x, x[..., :2, :2], a[0, :2], 2, 1, 2, True)
F.convolution_nd(x[0], x[1, :, :, :2], None, 2, 1, True, 2)
F.deconvolution_nd(x[0], x[1, :, :, :2].transpose(1, 0, 2), None, 2, 1, None, 2, 2)
F.layer_normalization(a, b[0], b[1], 0.1)
F.softmax_cross_entropy(a, t)
F.softmax_cross_entropy(x, labels, False, class_weight=p.array[:, 0])
F.softmax_cross_entropy(a, t, ignore_label=3, reduce="no")
F.softmax_cross_entropy(a, F.softmax(b))
F.softmax_cross_entropy(x, F.softmax(x[::-1]), False, soft_target_loss="kl-divergence")
F.softmax_cross_entropy(a, F.softmax(b), reduce="no")
F.sigmoid_cross_entropy(x[:, 0], labels // 2)
F.sigmoid_cross_entropy(x[:, 0], labels // 2, False)
F.mean_squared_error(a, b)
F.mean_absolute_error(ties, ties[::-1])
F.huber_loss(a, b, 0.5)
F.accuracy(x, labels)
F.accuracy(x, labels, -1)
F.accuracy(a[:, :, None, None], t)
F.accuracy(a, t * 0, 0)
""".strip().splitlines()


def inputs():
    rng = np.random.RandomState(0)
    floats = {
        "a": rng.randn(3, 4),
        "b": rng.randn(3, 4),
        "p": rng.rand(3, 4) + 0.5,
        "x": rng.randn(2, 3, 4, 5),
        "ties": np.array([[0, 1, 1, -1], [-1, 1, 0, -2], [0, -1, 0, -2]]),
    }
    others = {
        "t": np.array([3, 0, 3], np.int32),
        "labels": rng.randint(-1, 3, (2, 4, 5)).astype(np.int32),
        "mask": np.array([[1, 0, 0, 1], [0, 1, 1, 1], [1, 0, 1, 0]], bool),
    }
    return {name: array.astype(np.float32) for name, array in floats.items()}, others


def run(library, case, send=lambda array: array):
    """The output "y", or a tuple's "y0", "y1" and so on, and by name the gradients of their weighted sum."""
    F, (floats, others) = library.functions, inputs()
    leaves = {name: library.Variable(send(array)) for name, array in floats.items()}
    np.random.seed(1)
    result = eval(case, {"F": F, "np": np, **leaves, **{name: send(x) for name, x in others.items()}})
    results, several = {}, isinstance(result, tuple)
    for i, y in enumerate(result if several else [result]):
        results[f"y{i}" if several else "y"] = getattr(y, "array", y)
        if isinstance(y, library.Variable) and y.dtype.kind == "f" and y.requires_grad:
            y.grad = send(np.asarray(np.random.RandomState(i).standard_normal(y.shape), y.dtype))
            y.backward()
    return results | {name: x.grad for name, x in leaves.items() if x.grad is not None}


def signature(function):
    """Where Chainer takes `**kwargs`, its docstring begins with their names and defaults."""
    actual = inspect.signature(function)
    documented = re.match(rf"\s*{function.__name__}\((.*?)\)\n", function.__doc__ or "", re.DOTALL)
    if not documented or "kwargs" not in actual.parameters:
        return str(actual)
    parameters = inspect.signature(eval(f"(lambda {documented[1]}: None)")).parameters.values()
    named = [p if p.name in actual.parameters else p.replace(kind=p.KEYWORD_ONLY) for p in parameters]
    return str(inspect.Signature(named))


if __name__ == "__main__":
    import chainer

    warnings.simplefilter("ignore", DeprecationWarning)
    recorded = {f"{case} -> {key}": value for case in CASES for key, value in run(chainer, case).items()}
    np.savez_compressed(FOLDER / "functions.npz", **recorded)
    functions = inspect.getmembers(chainer.functions, inspect.isfunction)
    signatures = {name: signature(function) for name, function in functions}
    (FOLDER / "function_signatures.json").write_text(json.dumps(signatures, indent=0) + "\n")
