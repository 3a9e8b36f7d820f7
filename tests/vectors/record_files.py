"""A training run that is saved after three steps and resumed, written once for both libraries.

`python record_files.py minigrad` wrote files/minigrad_*.npz. Every later version must open them, so they are
never replaced. `python record_files.py chainer`, with Chainer 7.8.1, writes files/chainer_*.npz, and records
in files/resumed.npz how Chainer goes on from its own run and from minigrad's files.
"""

import importlib
import sys
from pathlib import Path

import numpy as np

FILES = Path(__file__).with_name("files")
WRITERS = ["chainer", "minigrad"]


def wave(shape, phase):
    return np.sin(np.arange(np.prod(shape)) ** 2 * 0.7 + phase).astype(np.float32).reshape(shape)


def fill(array):
    array[...] = wave(array.shape, 1) / 2


def build(lib, device="@numpy"):
    """A model with lazy shapes, a frozen bias and persistent values, and an optimizer with every formula."""
    L, model = lib.links, lib.Chain()
    with model.init_scope():
        model.conv = L.Convolution2D(None, 3, 2, nobias=True, initialW=fill)
        model.bn = L.BatchNormalization(3)
        model.heads = lib.ChainList(L.Linear(2, initialW=fill), L.Linear(2, initialW=fill))
    model.add_persistent("best", 0.0)
    model.add_persistent("unset", None)
    model.to_device(device)
    optimizer = lib.optimizers.AMSGrad(alpha=0.05, beta2=0.5).setup(model)
    model.conv.W.update_rule = lib.optimizers.MomentumSGD(0.1).create_update_rule()
    model.bn.gamma.update_rule = lib.optimizers.RMSprop().create_update_rule()
    model.bn.beta.update_rule = lib.optimizers.SGD().create_update_rule()
    model.heads[0].b.update_rule.enabled = False
    return model, optimizer


def train(lib, model, optimizer, steps):
    """The second head is first reached after the save."""

    def loss(step):
        h = lib.functions.tanh(model.bn(model.conv(model.device.send(wave((4, 2, 3, 3), step)))))
        return sum(lib.functions.mean(head(h) ** 2) for head in list(model.heads)[: 1 + (step >= 3)])

    for step in steps:
        optimizer.update(loss, step)
        optimizer.new_epoch()
        model.best += 0.25


def paths(writer):
    return [str(FILES / f"{writer}_{part}.npz") for part in ("model", "optimizer")]


def resumed(lib, files, device="@numpy"):
    pair = build(lib, device)
    for file, obj in zip(files, pair):
        lib.serializers.load_npz(file, obj)
    return finished(lib, *pair)


def finished(lib, model, optimizer):
    """Every value of the model after three more steps, as one vector."""
    train(lib, model, optimizer, range(3, 6))
    arrays = [param.array for _, param in sorted(model.namedparams())] + [model.bn.avg_mean, model.bn.avg_var]
    values = [lib.cuda.to_cpu(array).ravel() for array in arrays]
    return np.concatenate([*values, [model.best, optimizer.t, optimizer.epoch]])


if __name__ == "__main__":
    name = sys.argv[1]
    library = importlib.import_module(name)
    pair = build(library)
    train(library, *pair, range(3))
    for path, obj in zip(paths(name), pair):
        with open(path, "xb" if name == "minigrad" else "wb") as file:
            library.serializers.save_npz(file, obj)
    if name == "chainer":
        # Chainer cannot open its own optimizer's file while a parameter has no shape.
        results = {"chainer": finished(library, *pair), "minigrad": resumed(library, paths("minigrad"))}
        np.savez(FILES / "resumed.npz", **results)
