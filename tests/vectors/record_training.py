"""Chainer programs that use the Trainer and the data sets. test_chainer_name.py runs this file as it is.

    python record_training.py chainer_training.json files/chainer_snapshot.npz

That needs Chainer 7.8.1. The snapshot is written if it is not there, and one run resumes from it.
"""

import io
import json
import shutil
import sys
import tempfile
from pathlib import Path

import chainer
import chainer.functions as F
import chainer.links as L
import chainerx
import numpy as np
from chainer import datasets, training
from chainer.dataset import dataset_mixin
from chainer.training import extension, extensions, triggers

chainer.global_config.dtype = np.dtype("float64")


class Quadrants(dataset_mixin.DatasetMixin):
    points = np.random.RandomState(0).randn(47, 2)

    def __len__(self):
        return len(self.points)

    def get_example(self, i):
        return self.points[i], np.int32(self.points[i].prod() > 0)


class Counter(extension.Extension):
    """Has a state of its own."""

    priority = extension.PRIORITY_WRITER

    def __init__(self):
        self.calls, self.total = 0, np.zeros(2)

    def __call__(self, trainer):
        self.calls += 1
        self.total += trainer.updater.epoch
        chainer.report({"calls": (self.calls, 2), "total": self.total.sum(), "not a number": self.total})

    def serialize(self, serializer):
        self.calls = serializer("calls", self.calls)
        serializer("total", self.total)


def logged(trainer):
    trainer.run()
    log = json.loads(Path(trainer.out, "log").read_text())
    return [{key: value for key, value in entry.items() if key != "elapsed_time"} for entry in log]


def classifier(out, stop=(6, "epoch"), is_random=True, load=None):
    np.random.seed(1)
    middle = [L.BatchNormalization(8), L.PReLU((8,)), *[F.dropout] * is_random]
    model = L.Classifier(chainer.Sequential(L.Linear(8), *middle, L.Linear(2)))
    optimizer = chainer.optimizers.MomentumSGD(0.2).setup(model)
    train, test = datasets.split_dataset_random(Quadrants(), 33, seed=2)
    device = chainer.get_device(-1)
    assert device.xp is not chainerx
    batches = chainer.iterators.SerialIterator(train, 7, shuffle=is_random)
    trainer = training.Trainer(
        training.updaters.StandardUpdater(batches, optimizer, device=device), stop, out
    )
    # In batches of one size, as Chainer gives a short last one the weight of the others.
    evaluator = extensions.Evaluator(
        chainer.iterators.SerialIterator(test, 7, False, False), model, device=-1
    )
    trainer.extend(evaluator, call_before_training=True)
    trainer.extend(extensions.ExponentialShift("lr", 0.5, target=0.04), trigger=(1.5, "epoch"))
    trainer.extend(extensions.LinearShift("momentum", (0.5, 0.9), (3, 20)))
    trainer.extend(extensions.observe_lr(), trigger=(1, "iteration"))
    trainer.extend(Counter(), trigger=triggers.ManualScheduleTrigger([2, 9, 10, 22], "iteration"))
    best = triggers.MinValueTrigger("validation/main/loss")
    trainer.extend(extensions.observe_value("best", lambda t: t.updater.iteration), trigger=best)
    trainer.extend(extensions.observe_value("epochs", lambda t: optimizer.epoch))
    trainer.extend(extensions.LogReport(trigger=(4, "iteration")), call_before_training=True)
    trainer.extend(extensions.FailOnNonNumber())
    trainer.extend(extensions.DumpGraph("main/loss"))
    trainer.extend(extensions.PrintReport(["epoch"], out=io.StringIO()))
    trainer.extend(extensions.snapshot(), trigger=(11, "iteration"))
    if load:
        chainer.serializers.load_npz(load, trainer)
    return logged(trainer)


class Adversaries(training.StandardUpdater):
    def update_core(self):
        maker, critic = self.get_optimizer("maker"), self.get_optimizer("critic")
        real = self.converter(self.get_iterator("main").next(), self.device)["x"]
        fake = maker.target(np.random.randn(len(real), 3))
        between = chainer.Variable((real + fake.array) / 2)
        (slope,) = chainer.grad([critic.target(between)], [between], enable_double_backprop=True)
        penalty = F.mean((F.sqrt(F.sum(slope**2, 1)) - 1) ** 2)
        losses = F.mean(critic.target(fake) - critic.target(real)) + penalty, -F.mean(critic.target(fake))
        for optimizer, loss in zip((critic, maker), losses):
            optimizer.update(lambda loss=loss: loss)
            chainer.report({"loss": loss}, optimizer.target)


def adversaries(out):
    np.random.seed(3)
    maker = L.Linear(3, 2)
    critic = chainer.Sequential(L.Linear(2, 5), F.tanh, L.Linear(5, 1, nobias=True))
    optimizers = {"maker": chainer.optimizers.Adam(0.01), "critic": chainer.optimizers.RMSprop()}
    optimizers["maker"].setup(maker), optimizers["critic"].setup(critic)
    batches = chainer.iterators.MultithreadIterator(
        datasets.DictDataset(x=Quadrants.points), 10, shuffle=False
    )
    trainer = training.Trainer(Adversaries(batches, optimizers), (12, "iteration"), out)
    trainer.extend(extensions.LogReport(trigger=(0.5, "epoch")))
    table = io.StringIO()
    trainer.extend(extensions.PrintReport(["iteration", "absent", "critic/loss"], out=table))
    return {
        "log": logged(trainer),
        "table": [row.split() for row in table.getvalue().replace("\033[J", "").splitlines()],
    }


def views():
    letters, summary = list("abcdefghijk"), chainer.DictSummary()
    for entry in ({"a": 1, "b": (2.0, 3)}, {"a": chainer.Variable(np.array(4.0)), "b": np.float32(7)}):
        summary.add(entry)
    parts = [
        *datasets.split_dataset(letters, 4),
        *datasets.split_dataset_n(letters, 3),
        *datasets.split_dataset_n_random(letters, 2, seed=1),
        *(part for pair in datasets.get_cross_validation_datasets(letters, 3) for part in pair),
        *(part for pair in datasets.get_cross_validation_datasets_random(letters, 4, 5) for part in pair),
        datasets.TupleDataset(letters, range(11)),
        datasets.DictDataset(a=letters, b=range(11)),
        datasets.TransformDataset(letters, str.upper),
    ]
    joined = datasets.ConcatenatedDataset(letters[:2], [], letters[5:])
    return {
        "parts": [[list(part), part[-1], part[::-2]] for part in parts],
        "joined": [len(joined), joined[[7, 0, 2]], joined[np.arange(2)]],
        "statistics": {key: float(value) for key, value in summary.make_statistics().items()},
    }


if __name__ == "__main__":
    results, snapshot = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        found = {"whole": classifier(folder, is_random=False)}
        if not Path(snapshot).exists():
            shutil.copy(Path(folder, "snapshot_iter_11"), snapshot)
        found["resumed"] = classifier(folder, is_random=False, load=snapshot)
        found["random"] = classifier(folder)
        stop = triggers.EarlyStoppingTrigger(monitor="validation/main/accuracy", patience=2)
        found["stopped early"] = classifier(folder, stop)
        found |= {"adversaries": adversaries(folder), "views": views()}
    Path(results).write_text(json.dumps(found, separators=(",", ":")) + "\n")
