"""Record a release's pickle of a model and its optimizer. Run it with that release installed.

python tests/vectors/record_release.py tests/vectors
"""

import functools
import pickle
import sys
from pathlib import Path

import numpy as np

import minigrad
import minigrad.functions as F
import minigrad.links as L


def step(optimizer):
    rng = np.random.default_rng(optimizer.t)
    np.random.seed(optimizer.t)
    optimizer.update(optimizer.target, rng.normal(size=(3, 2, 5, 5)).astype("f"), np.array([0, 1, 1]))


def trained():
    np.random.seed(0)
    layers = minigrad.Sequential(
        L.Convolution2D(2, 3, 3, pad=1, initialW=minigrad.initializers.HeNormal()),
        L.BatchNormalization(3),
        F.relu,
        L.Deconvolution2D(2, 2, stride=2),
        functools.partial(F.max_pooling_2d, ksize=4),
        F.dropout,
        L.Linear(2),
    )
    model = L.Classifier(layers)
    with model.init_scope():
        model.unused = minigrad.ChainList(L.Convolution1D(4, 3))  # It has no shape yet.
    optimizer = minigrad.optimizers.Adam(0.01).setup(model)
    optimizer.add_hook(minigrad.optimizer_hooks.WeightDecay(0.1))
    optimizer.add_hook(minigrad.optimizer_hooks.GradientClipping(5))
    step(optimizer)
    return optimizer


if __name__ == "__main__":
    folder, optimizer = Path(sys.argv[1]), trained()
    iterator = minigrad.iterators.SerialIterator(range(5), 2, shuffle=False)
    iterator.next()
    stored = pickle.dumps((optimizer, iterator, minigrad.Variable(np.arange(3.0), name="v")), 4)
    step(optimizer)
    after = {path: param.array for path, param in optimizer.target.namedparams(include_uninit=False)}
    (folder / "files/release.pickle").write_bytes(pickle.dumps((stored, after), 4))
