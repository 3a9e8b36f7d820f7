import pytest

from examples import custom_op
from minigrad import cuda

from ..backends.test_nvrtc import ELEMENTWISE_OPTIONS, FLOATS, compile_for, cupy, generated  # noqa: F401


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_custom_kernel_compiles_for_a_real_gpu(dtype, compile_for, monkeypatch):  # noqa: F811
    monkeypatch.setattr(cuda, "elementwise", cupy.ElementwiseKernel)  # Which asks for no driver.
    cubin, _ = compile_for("sm_90", generated(custom_op.snake_kernel(), {"T": dtype}), ELEMENTWISE_OPTIONS)
    assert b".text.snake\0" in cubin
