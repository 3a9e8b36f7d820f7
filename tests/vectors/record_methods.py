"""A Trainer whose links and optimizer define `serialize`, which minigrad 0.1 did not call.

That version ran this to write files/minigrad_methods.npz.
"""

import shutil
import sys
import tempfile

import numpy as np

import minigrad
import minigrad.links as L
from minigrad import datasets, iterators, training


class Counting(L.Linear):
    calls = 0

    def serialize(self, serializer):
        super().serialize(serializer)
        self.calls = serializer("calls", self.calls)


class Renaming(minigrad.Chain):
    def forward(self, x):
        return self.b(self.a(x))

    def serialize(self, serializer):
        self.a.serialize(serializer["first"])
        self.b.serialize(serializer["b"])


class Scheduled(minigrad.optimizers.MomentumSGD):
    def serialize(self, serializer):
        super().serialize(serializer)
        self.lr = serializer("lr", self.lr)


def build(out, iterations):
    np.random.seed(0)
    model = L.Classifier(Renaming(a=L.Linear(2, 3), b=Counting(3, 2)))
    examples = datasets.TupleDataset(np.random.randn(6, 2).astype("f"), np.int32([0, 1] * 3))
    updater = training.StandardUpdater(iterators.SerialIterator(examples, 2), Scheduled(0.1).setup(model))
    trainer = training.Trainer(updater, (iterations, "iteration"), out)
    trainer.extend(training.extensions.snapshot(autoload=True), trigger=(4, "iteration"))
    return trainer


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        build(folder, 4).run()
        shutil.copy(f"{folder}/snapshot_iter_4", sys.argv[1])
