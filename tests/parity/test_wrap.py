"""`minigrad.torch.wrap` beside torch's own ops. `pytest --device cuda THIS_FILE` runs it on a GPU."""

import gc
import weakref

import numpy as np
import pytest

import minigrad
import minigrad.functions as F

torch = pytest.importorskip("torch")
bridge = pytest.importorskip("minigrad.torch")
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint


def assert_change_is_noticed(y, prefix=""):
    with pytest.raises(RuntimeError, match=f"{prefix}.*modified by an inplace operation"):
        y.sum().backward()


@pytest.fixture
def normal(place):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).double().to(place).requires_grad_()


def address(array):
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr


def ours(x, W, *, affine):
    h = F.tanh(F.group_normalization(F.convolution_2d(x, W, pad=1), 2, *affine))
    return {"map": h, "sums": [F.sum(F.exp(h) * x, axis=1)]}


def theirs(x, W, *, affine):
    h = torch.nn.functional.conv2d(x, W, padding=1).reshape(2, 2, -1)
    h = ((h - h.mean(2, True)) / (h.var(2, correction=0, keepdim=True) + 1e-5).sqrt()).reshape(x.shape)
    h = (h * affine[0][:, None, None] + affine[1][:, None, None]).tanh()
    return {"map": h, "sums": [(h.exp() * x).sum(1)]}


def test_a_nested_function_equals_torch_to_the_fourth_order(normal):
    inputs = [normal(2, 4, 3, 3), normal(4, 4, 3, 3), normal(4), normal(4)]

    def orders(func):
        result = func(*inputs[:2], affine=inputs[2:])
        values = [result["map"], *result["sums"]]
        yield values
        for _ in range(4):
            # Ops of torch's in between, so that the incoming gradients depend on the inputs too.
            values = torch.autograd.grad(sum((v / 30).sin().sum() for v in values), inputs, create_graph=True)
            yield values

    for got, expected in zip(orders(bridge.wrap(ours)), orders(theirs), strict=True):
        torch.testing.assert_close(got, expected, rtol=1e-8, atol=1e-12)


def test_memory_is_shared_without_a_copy(normal):
    x = normal(5, 6)[1:, ::2]
    assert bridge.wrap(lambda x: address(x.array))(x) == x.data_ptr()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_a_view_of_weights_is_copied(mode, normal, device):
    link, x = minigrad.links.EmbedID(8, 4, initialW=1).to_device(device), normal(3, 4)
    with mode():
        bridge.wrap(lambda x: link.W[: len(x)])(x).detach().add_(5)
    assert (link.W.array == 1).all()


@pytest.mark.parametrize("func", [F.relu, F.leaky_relu, F.tanh])
def test_a_result_may_be_changed_in_place(func, normal):
    x = normal(9)
    (expected,) = torch.autograd.grad(-bridge.wrap(func)(x).sum(), x)
    torch.testing.assert_close(torch.autograd.grad(bridge.wrap(func)(x).neg_().add_(5).sum(), x)[0], expected)


def test_a_gradient_of_a_mask_notices_that_its_input_has_changed(normal):
    x, gy = normal(9), normal(9)
    h = x * 1
    (g,) = torch.autograd.grad(bridge.wrap(F.leaky_relu)(h, -0.5), h, gy, create_graph=True)
    with torch.no_grad():
        h.neg_()
    assert_change_is_noticed(g)


@pytest.mark.parametrize(
    ("func", "reference"),
    [
        (lambda x: x, lambda x: x),
        (lambda x: x.reshape(-1), lambda x: x.reshape(-1)),
        (lambda x: (x * 2).T, lambda x: (x * 2).T),
        (lambda x: (x * 2)[::-1, ::-1], lambda x: (x * 2).flip(0, 1)),
        (lambda x: (x[:1] * 2)[::-1], lambda x: x[:1] * 2),
        (lambda x: F.broadcast_to(x * 2, (2, 3, 4)), lambda x: (x * 2).expand(2, 3, 4)),
        (lambda x: F.sum(x), lambda x: x.sum()),
        (lambda x: x[:0], lambda x: x[:0]),
    ],
)
def test_a_view_comes_out_contiguous_and_in_memory_of_its_own(func, reference, normal):
    x = normal(3, 4)
    before, y, expected = x.detach().clone(), bridge.wrap(func)(x), reference(x)
    assert y.is_contiguous() and min(y.stride(), default=0) >= 0
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(*(torch.autograd.grad(z.sum(), x) for z in (y, expected)))
    y.zero_()
    assert torch.equal(x, before)


def test_integers_come_out_contiguous_too(place):
    counts = torch.arange(24, device=place).reshape(2, 3, 4)
    y = bridge.wrap(lambda counts: counts.transpose(0, 2, 1))(counts)
    assert y.is_contiguous() and torch.equal(y, counts.mT)


def test_two_results_do_not_share_memory(normal):
    x = normal(3)
    first, second = bridge.wrap(lambda x: [x * 2] * 2)(x)
    first.zero_()
    torch.testing.assert_close(second, 2 * x)


def test_integers_and_plain_values_pass(normal, place):
    def func(x, rows, name):
        assert not isinstance(rows, minigrad.Variable)
        return x[rows], rows * 2, name, x * 3

    x = normal(3)
    picked, doubled, name, _ = bridge.wrap(func)(x, torch.tensor([2, 2], device=place), "name")
    assert (doubled.tolist(), doubled.requires_grad, name) == ([4, 4], False, "name")
    picked.sum().backward()
    assert x.grad.tolist() == [0, 0, 2]


def test_the_function_runs_once_so_a_random_mask_is_kept(normal, rng):
    x = normal(200)
    y = bridge.wrap(lambda x: x * x.device.send(rng.random(200).round()))(x)
    y.sum().backward()
    assert 50 < (y == 0).sum() < 150
    torch.testing.assert_close(x.grad, y / x)


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_follows_torchs_seed_and_so_survives_checkpointing(reentrant, normal):
    x, dropout = normal(200), bridge.wrap(F.dropout)
    torch.manual_seed(0)
    y = checkpoint(lambda x: dropout(x).square(), x, use_reentrant=reentrant)
    y.sum().backward()
    torch.testing.assert_close(x.grad, 2 * y / x)
    torch.manual_seed(0)
    assert [dropout(x).square().equal(y) for _ in range(2)] == [True, False]


@pytest.mark.parametrize("own", [False, True])
def test_a_random_function_has_no_derivative_inside_vmap(own, normal, rng):
    noisy = bridge.wrap(lambda x: F.sum(x * x.device.send(rng.random(50)) if own else F.dropout(x)))
    with pytest.raises(ValueError, match="func must give the same results at every call"):
        torch.func.vmap(torch.func.grad(noisy))(normal(3, 50).detach())


def test_torchs_backward_never_writes_to_a_gradient_that_another_branch_has(normal):
    func = bridge.wrap(lambda x: F.reshape(x, (20, 20)) + F.reshape(x * 3, (20, 20)))
    x, other, seed = normal(400), normal(20, 20), torch.ones_like(normal(20, 20))
    for _ in range(3):
        found = torch.autograd.grad(other * 2 + func(x), (x, other), seed)
        assert [set(g.flatten().tolist()) for g in (*found, seed)] == [{4}, {2}, {1}]


def test_the_mode_is_torchs(normal):
    recorded = []
    func = bridge.wrap(lambda x: recorded.append((y := F.exp(x)).creator is not None) or y)
    x = normal(3)
    with torch.no_grad():
        assert not func(x).requires_grad
    with torch.inference_mode():
        torch.testing.assert_close(func(x + 0), x.exp())
    with minigrad.no_backprop_mode():
        torch.testing.assert_close(torch.autograd.grad(func(x).sum(), x)[0], x.exp())
    assert not func(x.detach()).requires_grad
    assert recorded == [False, False, True, False]


def uncopied(func):
    """`func` on tensors with no copy of its results, as the named ops are."""
    return bridge.autograd.bridged(func, func.__name__, fresh_results=True)


def test_torch_notices_a_change_in_place(normal):
    x, exp, square = normal(3), uncopied(F.exp), bridge.wrap(lambda x: x * x)
    y = square(h := x + 0)
    h.add_(1)
    assert_change_is_noticed(y)
    assert_change_is_noticed(exp(x).add_(1))
    (gx,) = torch.autograd.grad((y := exp(x)).sum(), x, create_graph=True)
    y.detach().add_(1)
    assert_change_is_noticed(gx)

    # A result that no backward reads may be changed.
    square(x).mul_(3).sum().backward()
    torch.testing.assert_close(x.grad, 6 * x)


def checkpointed(func, x):
    return checkpoint(func, x, use_reentrant=False)


def saved_as_copies(func, x):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        return func(x)


@pytest.mark.parametrize("run", [checkpointed, saved_as_copies])
def test_a_change_in_place_is_noticed_where_torch_does_not_check(run, normal):
    x, exp = normal(3), uncopied(F.exp)
    assert_change_is_noticed(run(exp, x).add_(1), "exp: ")
    (gx,) = torch.autograd.grad((y := run(exp, x)).sum(), x, create_graph=True)
    torch.testing.assert_close(torch.autograd.grad(gx.sum(), x, retain_graph=True)[0], x.exp())
    y.detach().add_(1)
    assert_change_is_noticed(gx)
    y = run(bridge.wrap(F.sin), h := x + 0)
    h.add_(1)
    assert_change_is_noticed(y)


def test_freed_storage_is_not_read(normal):
    y = bridge.wrap(F.sin)(h := normal(3) + 0)
    h.untyped_storage().resize_(0)
    assert_change_is_noticed(y, "sin: ")


def test_the_fallbacks_for_torchs_private_queries(normal, monkeypatch):
    for name in ("is_transformed", "keeps_graph"):
        monkeypatch.setattr(bridge.private, name, bridge.private._or_default(None, True))
    x, a, product = normal(3), normal(3).detach(), bridge.wrap(lambda x, a: F.sum(F.tanh(x * a)))
    assert torch.autograd.gradgradcheck(product, (x, a), (normal(),))
    mixed = TRANSFORMS["mixed grads"]
    torch.testing.assert_close(mixed(product)(x, a), mixed(lambda x, a: (x * a).tanh().sum())(x, a))


@pytest.mark.parametrize("order", [0, 1, 2])
def test_nothing_is_left_after_1000_steps(order, normal):
    """Without the cycle collector, and even if the losses are kept, as a careless loop does."""
    arrays, losses, x = [], [], normal(3)

    @bridge.wrap
    def func(x):
        h = F.tanh(x)
        y = F.exp(h * x)
        arrays.extend(weakref.ref(v.array) for v in (x, h, y))
        return y

    gc.disable()
    try:
        for _ in range(1000):
            loss = func(x * 1).sum()
            if order == 2:
                loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
            if order:
                loss.backward()
                losses.append(loss)
        del loss
        assert len(arrays) == 3000 and not any(array() is not None for array in arrays)
    finally:
        gc.enable()


def test_a_second_backward_needs_retain_graph(normal):
    x = normal(3)
    y = bridge.wrap(F.exp)(x).sum()
    y.backward(retain_graph=True)
    y.backward()
    torch.testing.assert_close(x.grad, 2 * x.exp())
    with pytest.raises(RuntimeError, match="a second time"):
        y.backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant, normal):
    x = normal(3)
    checkpoint(lambda x: bridge.wrap(F.tanh)(x * 2), x, use_reentrant=reentrant).sum().backward()
    torch.testing.assert_close(x.grad, 2 / (2 * x).cosh() ** 2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_lets_narrow_and_float32_tensors_meet(dtype, normal, place):
    x, W = normal(2, 3).to(dtype), normal(4, 3).float()
    with torch.autocast(x.device.type, dtype):
        y = bridge.wrap(F.linear)(x, W)
    expected = (x.float() @ W.T).to(dtype)
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(*(torch.autograd.grad(z.sum(), [x, W]) for z in (y, expected)))


TRANSFORMS = {
    "grad": lambda f: torch.func.grad(f, (0, 1)),
    "mixed grads": lambda f: torch.func.grad(lambda a, b: torch.func.grad(f)(a, b).square().sum(), 1),
    "vjp": lambda f: lambda a, b: torch.func.vjp(f, a, b)[1](a.new_ones(())),
    "jacrev twice": lambda f: torch.func.jacrev(torch.func.jacrev(f), (0, 1)),
    "vmap": lambda f: torch.func.vmap(f, (1, None)),
    "vmap of grad": lambda f: torch.func.vmap(torch.func.grad(f, (0, 1)), (0, None)),
    "vmap of jacrev twice": lambda f: torch.func.vmap(torch.func.jacrev(torch.func.jacrev(f)), (0, None)),
    "vmap of jacrev, unrecorded": lambda f: torch.no_grad()(torch.func.vmap(torch.func.jacrev(f), (0, None))),
    "grad of vmap": lambda f: torch.func.grad(lambda a, b: torch.func.vmap(f, (0, None))(a, b).prod()),
    "jvp": lambda f: lambda a, b: torch.func.jvp(f, (a, b), (a.sin(), b.cos())),
    "jacfwd": lambda f: torch.func.jacfwd(f, (0, 1)),
    "jacfwd, unrecorded": lambda f: torch.no_grad()(torch.func.jacfwd(f, 1)),
    "hessian": lambda f: torch.func.hessian(f, (0, 1)),
    "hessian, unrecorded": lambda f: torch.no_grad()(torch.func.hessian(f, 1)),
    "jacfwd twice": lambda f: torch.func.jacfwd(torch.func.jacfwd(f, 1), (0, 1)),
    "jacrev of jacfwd": lambda f: torch.func.jacrev(torch.func.jacfwd(f, 1), (0, 1)),
    "jacfwd of hessian": lambda f: torch.func.jacfwd(torch.func.hessian(f, 1), 1),
    "vmap of hessian": lambda f: torch.func.vmap(torch.func.hessian(f), (0, None)),
    "jacfwd of vmap": lambda f: torch.func.jacfwd(torch.func.vmap(f, (0, None)), (0, 1)),
}
# Torch's forward mode loads rules that are written in TorchScript.
forward_mode = pytest.mark.filterwarnings("ignore:.*torch.jit.script")


@forward_mode
@pytest.mark.parametrize("name", TRANSFORMS)
def test_torch_func(name, normal):
    inputs = normal(3, 3).detach(), normal(3).detach()
    got = TRANSFORMS[name](bridge.wrap(lambda a, b: F.sum(F.tanh(a * b))))(*inputs)
    torch.testing.assert_close(got, TRANSFORMS[name](lambda a, b: (a * b).tanh().sum())(*inputs))


def test_a_gradient_inside_vmap_keeps_the_mode_of_its_forward(normal):
    def loss(x):
        with minigrad.using_config("train", False):
            return bridge.wrap(F.dropout)(x).sum()

    x = normal(2, 50).detach()
    torch.testing.assert_close(torch.func.vmap(torch.func.grad(loss))(x), torch.ones_like(x))


@forward_mode
def test_gradcheck_of_forward_mode(normal):
    x, box = normal(1, 2, 6, 6), normal(1, 4) / 10 + normal(1).new_tensor([0.7, 1.3, 4.2, 4.4])

    def pooled(x, box):
        return bridge.roi_align(x, [box], 2, sampling_ratio=2, aligned=True)

    assert torch.autograd.gradcheck(pooled, (x, box), check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(pooled, (x, box), check_fwd_over_rev=True, fast_mode=True)


@forward_mode
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_a_tangent_comes_from_the_one_run_and_skips_integers(mode, normal, rng):
    @bridge.wrap
    def func(x, other):
        return x * x.device.send(rng.random(200)), F.argmax(x), other * 2

    x, tangent, dual = normal(200).detach(), normal(200).detach(), torch.autograd.forward_ad
    with mode(), dual.dual_level():
        y, place, constant = map(dual.unpack_dual, func(dual.make_dual(x, tangent), x))
    torch.testing.assert_close(y.tangent, y.primal / x * tangent)
    assert place.tangent is None and not constant.tangent.any()
    assert torch.func.jvp(lambda x: bridge.wrap(F.argmax)(x) * x, (x,), (tangent,))[1].equal(
        x.argmax() * tangent
    )


# Dynamo looks at the `grad` of a tensor that enters a graph, which warns for one that is no leaf.
@pytest.mark.filterwarnings("ignore:The .grad attribute", "ignore:.*torch.jit.script")
def test_torch_compile_breaks_its_graph_at_the_call(normal):
    x, tanh = normal(3), bridge.wrap(F.tanh)

    def func(x):
        return tanh(x * 2).sin().sum()

    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(func, backend="aot_eager", fullgraph=True)(x)
    got, expected = torch.compile(func, backend="aot_eager")(x), (x * 2).tanh().sin().sum()
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, x) for y in (got, expected)))


def test_bad_arguments(normal):
    with pytest.raises(TypeError, match="wrap: func must be callable, got int"):
        bridge.wrap(3)
    with pytest.raises(
        ValueError, match=r"matmul: all tensors must be on the CPU, or all on one .* and meta"
    ):
        bridge.wrap(F.matmul)(normal(2, 2), torch.ones(2, 2, device="meta"))
    with pytest.raises(TypeError, match=r"requires a gradient must be real, got torch\.complex128"):
        bridge.wrap(abs)(normal(2) * 1j)
    with pytest.raises(ValueError, match="tanh: the batch of vmap must have a sample"):
        torch.func.vmap(bridge.wrap(F.tanh))(normal(0, 2))


def test_work_is_queued_on_torchs_current_stream(gpu, normal):
    streams, stream = [], torch.cuda.Stream()

    class Double(minigrad.FunctionNode):
        def forward(self, inputs):
            streams.append(gpu.xp.cuda.get_current_stream().ptr)
            return (inputs[0] * 2,)

        def backward(self, indexes, grads):
            return Double().apply(grads)

    x = normal(1000)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)  # Work on any other stream would overtake the next line.
        h = x + 1
        y = bridge.wrap(lambda x: Double().apply([x])[0])(h)
        (gh,) = torch.autograd.grad(y, h, y)
    stream.synchronize()
    assert streams == [stream.cuda_stream] * 2
    torch.testing.assert_close(gh, 4 * (x + 1))


def test_torchs_deterministic_mode_is_followed(gpu, normal):
    torch.use_deterministic_algorithms(True)
    try:
        assert bridge.wrap(lambda x: (x, minigrad.config.deterministic))(normal(1))[1]
    finally:
        torch.use_deterministic_algorithms(False)
