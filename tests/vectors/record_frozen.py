"""A Trainer with a layer frozen in each way. minigrad 0.1 ran this to write files/minigrad_frozen.npz."""

import sys
import tempfile

import numpy as np

import minigrad
import minigrad.links as L
from minigrad import datasets, iterators, training


def build(out, iterations):
    np.random.seed(0)
    model = L.Classifier(minigrad.Chain(a=L.Linear(2, 3), b=L.Linear(3, 3), c=L.Linear(3, 2)))
    layers = model.predictor
    layers.forward = lambda x: layers.c(layers.b(layers.a(x)))
    optimizer = minigrad.optimizers.Adam(0.1).setup(model)
    layers.a.disable_update()
    layers.b.W.requires_grad = False
    examples = datasets.TupleDataset(np.random.randn(6, 2).astype("f"), np.int32([0, 1] * 3))
    updater = training.StandardUpdater(iterators.SerialIterator(examples, 2), optimizer)
    return training.Trainer(updater, (iterations, "iteration"), out)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        (trainer := build(folder, 4)).run()
        minigrad.serializers.save_npz(sys.argv[1], trainer)
