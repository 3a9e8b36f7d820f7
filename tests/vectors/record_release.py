"""Record a release's import paths, signatures and a pickle. Run it with that release installed.

python tests/vectors/record_release.py tests/vectors
"""

import functools
import importlib
import inspect
import json
import pickle
import sys
from pathlib import Path

import numpy as np

import minigrad
import minigrad.functions as F
import minigrad.links as L


def parameters(value):
    try:
        found = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return None
    plain = (type(None), bool, int, float, str, tuple)
    return [[p.name, int(p.kind), repr(p.default) if isinstance(p.default, plain) else None] for p in found]


def describe(value):
    """The parameters of a callable, and of each public member of a class."""
    if not (getattr(value, "__module__", None) or "").startswith("minigrad") or not callable(value):
        return {}
    members = [name for name in dir(value) if name[0] != "_"] if isinstance(value, type) else []
    return {"": parameters(value)} | {name: parameters(getattr(value, name)) for name in members}


def surface():
    """For each module that is not private, its names. And each of those under the path that pickles use."""
    modules = {}
    for path, module in sorted(sys.modules.items()):
        if path.split(".")[0] == "minigrad" and "._" not in path and hasattr(module, "__all__"):
            modules[path] = module.__name__
    names, objects = {}, {}
    for path in sorted(set(modules.values())):
        module = importlib.import_module(path)
        names[path] = " ".join(module.__all__)
        for name in module.__all__:
            if described := describe(value := getattr(module, name)):
                objects[f"{value.__module__}:{value.__qualname__}"] = {"is": f"{path}:{name}", **described}
    return {"modules": modules, "names": names, "objects": objects}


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
    found = surface()
    lines = [
        f'"{key}": {{\n' + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in part.items()) + "\n}"
        for key, part in found.items()
    ]
    (folder / "release.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    iterator = minigrad.iterators.SerialIterator(range(5), 2, shuffle=False)
    iterator.next()
    stored = pickle.dumps((optimizer, iterator, minigrad.Variable(np.arange(3.0), name="v")), 4)
    step(optimizer)
    after = {path: param.array for path, param in optimizer.target.namedparams(include_uninit=False)}
    (folder / "files/release.pickle").write_bytes(pickle.dumps((stored, after), 4))
