"""Programs that use optimizers, written once for both libraries.

Run this file where Chainer 7.8.1 is installed to record its results in chainer_optimizers.npz.
"""

from pathlib import Path

import numpy as np

STEPS = 6


def make(name, **options):
    return lambda lib, link: getattr(lib.optimizers, name)(**options).setup(link)


def decay_then_clip(lib, link):
    optimizer = lib.optimizers.MomentumSGD(0.1).setup(link)
    optimizer.add_hook(lib.optimizer_hooks.WeightDecay(0.3))
    optimizer.add_hook(lib.optimizer_hooks.GradientClipping(3))
    return optimizer


def decay_of_a_frozen_one(lib, link):
    optimizer = lib.optimizers.MomentumSGD(0.1).setup(link)
    optimizer.add_hook(lib.optimizer_hooks.WeightDecay(0.3))
    link.b.update_rule.enabled = False
    return optimizer


def rules_of_their_own(lib, link):
    def double(rule, param):
        param.grad *= 2

    def clip_weights(optimizer):
        for param in optimizer.target.params():
            param.array[...] = param.xp.clip(param.array, -0.8, 0.8)

    optimizer = lib.optimizers.RMSprop().setup(link)
    link.a.update_rule.add_hook(lib.optimizer_hooks.WeightDecay(0.5))
    link.b.update_rule.add_hook(double)
    link.b.update_rule.add_hook(lib.optimizer_hooks.WeightDecay(0.5))
    link.c.update_rule.hyperparam.lr = 0.2
    link.c.update_rule.hyperparam.alpha = 0.5
    optimizer.add_hook(lambda o: setattr(o, "lr", 0.1 / (o.t + 1)), "schedule")
    optimizer.add_hook(clip_weights, timing="post")
    return optimizer


def two_optimizers(lib, link):
    optimizer = lib.optimizers.SGD(0.1).setup(link)
    link.a.update_rule = lib.optimizers.Adam(0.05).create_update_rule()
    return optimizer


def scheduled_adabound(lib, link):
    optimizer = lib.optimizers.Adam(0.1, eta=0.5, adabound=True, gamma=0.5).setup(link)
    optimizer.add_hook(lambda o: setattr(o, "alpha", o.alpha * 0.8), timing="post")
    return optimizer


def a_formula_of_ones_own(lib, link):
    class AdaGradRule(lib.optimizer.UpdateRule):
        def init_state(self, param):
            self.state["h"] = param.xp.ones(param.shape, param.dtype)

        def update_core_cpu(self, param):
            self.state["h"] += param.grad * param.grad
            param.array -= self.hyperparam.lr * param.grad / param.xp.sqrt(self.state["h"])

        update_core_gpu = update_core_cpu

    class AdaGrad(lib.optimizer.GradientMethod):
        lr = lib.optimizer.HyperparameterProxy("lr")

        def create_update_rule(self):
            return AdaGradRule(self.hyperparam)

    optimizer = AdaGrad()
    optimizer.lr = 0.3
    return optimizer.setup(link)


PROGRAMS = {
    **{name: make(name) for name in ("SGD", "MomentumSGD", "RMSprop", "Adam", "AdamW", "AMSGrad")},
    "rmsprop_inside": make("RMSprop", lr=0.1, alpha=0.7, eps=0.1, eps_inside_sqrt=True),
    "rmsprop_outside": make("RMSprop", lr=0.1, alpha=0.7, eps=0.1),
    "adam_decay": make("Adam", alpha=0.1, eta=0.5, weight_decay_rate=0.1),
    "amsgrad_decay": make("Adam", alpha=0.1, beta2=0.5, eta=0.5, weight_decay_rate=0.1, amsgrad=True),
    "amsbound": make("Adam", alpha=0.1, beta2=0.5, amsgrad=True, adabound=True, gamma=0.5),
    **{
        program.__name__: program
        for program in (
            decay_then_clip,
            decay_of_a_frozen_one,
            rules_of_their_own,
            two_optimizers,
            scheduled_adabound,
            a_formula_of_ones_own,
        )
    },
}


def wave(shape, phase, dtype):
    return np.sin(np.arange(np.prod(shape, dtype=int)) * 1.7 + phase).astype(dtype).reshape(shape)


def run(lib, name, dtype, device="@numpy"):
    """The weights after each step, as rows. The gradients shrink, and one is None at the third step."""
    device, link = lib.get_device(device), lib.Link()
    with link.init_scope():
        link.a, link.b, link.c = (lib.Parameter(wave(shape, 1, dtype)) for shape in [(5, 7), (3,), (1,)])
    link.to_device(device)
    optimizer, params, rows = PROGRAMS[name](lib, link), [link.a, link.b, link.c], []

    def loss(step, used):
        return sum(lib.functions.sum(p * device.send(wave(p.shape, step, dtype) / step**2) * 2) for p in used)

    for step in range(1, STEPS + 1):
        optimizer.update(loss, step, used=params[:2] if step == 3 else params)
        rows.append(np.concatenate([lib.cuda.to_cpu(p.array).ravel() for p in params]))
    return np.array(rows)


if __name__ == "__main__":
    import chainer

    results = {name: run(chainer, name, np.float64) for name in PROGRAMS}
    np.savez_compressed(Path(__file__).with_name("chainer_optimizers.npz"), **results)
