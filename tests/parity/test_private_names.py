"""Without one of torch's private names, the bridge is right or refuses."""

import importlib
import types

import pytest

import minigrad.functions as F

torch = pytest.importorskip("torch")
bridge = pytest.importorskip("minigrad.torch")
make_fx = pytest.importorskip("torch.fx.experimental.proxy_tensor").make_fx
private, dual = bridge.private, torch.autograd.forward_ad

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture
def probe_without():
    """Probes again, while `hide` has changed torch."""
    before = dict(vars(private))

    def probe(hide):
        with pytest.MonkeyPatch.context() as patch:
            hide(patch)
            importlib.reload(private)

    yield probe
    vars(private).update(before)


def pooled(x):
    return bridge.roi_align(x, torch.tensor([[0, 0.5, 0.5, 3, 3]], dtype=x.dtype), 2)


X = torch.arange(25.0, dtype=torch.float64).reshape(1, 1, 5, 5)


@pytest.mark.parametrize("left", [{}, {"_current_level": -1}], ids=["gone", "no longer counted"])
def test_tangents_never_become_zero(left, probe_without):
    recorded = make_fx(pooled)(X)
    moved = types.SimpleNamespace(dual_level=dual.dual_level, **left)
    probe_without(lambda patch: patch.setattr(torch.autograd, "forward_ad", moved))
    torch.compiler.reset()
    with dual.dual_level():
        for func in (pooled, torch.compile(pooled, backend="eager")):
            torch.testing.assert_close(
                dual.unpack_dual(func(dual.make_dual(X, X * 2))).tangent, pooled(X) * 2
            )
        with pytest.raises(RuntimeError, match="roi_align: a recorded call has no forward mode"):
            recorded(dual.make_dual(X, X))
    torch.compiler.reset()


def test_a_result_is_never_recorded_as_a_constant(probe_without):
    def hide(patch):
        for name in ("get_proxy_mode", "get_innermost_proxy_mode"):
            patch.delattr(torch.fx.experimental.proxy_tensor, name, raising=False)

    probe_without(hide)
    torch.testing.assert_close(make_fx(pooled)(X)(X * 2), pooled(X) * 2)
    torch.testing.assert_close(bridge.wrap(F.sin)(X), X.sin())
    with pytest.raises(RuntimeError, match="cannot record a wrapped function"):
        make_fx(lambda x: bridge.wrap(F.sin)(x))(X)


def test_a_change_that_cannot_be_seen_is_not_read(probe_without):
    probe_without(lambda patch: patch.setattr(torch.Tensor, "_version", None, raising=False))
    x = X.clone().requires_grad_()
    with torch.autograd.graph.save_on_cpu():
        y = bridge.wrap(F.sin)(h := x + 0)
    h.detach().zero_()
    y.sum().backward()
    torch.testing.assert_close(x.grad, X.cos())
