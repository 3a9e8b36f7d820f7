"""The check of an install: it prints the versions and devices, and tests each family of ops."""

import importlib.metadata
import platform
from collections.abc import Callable
from typing import Any

import numpy as np

import minigrad
import minigrad.functions as F
from minigrad import optimizers
from minigrad.backends import threads
from minigrad.backends.dispatch import cpu_kernels
from minigrad.backends.placement import Device, gpu_count
from minigrad.gradient_check import check_gradients
from minigrad.testing import assert_cpu_gpu_equal


def differentiable_ops() -> dict[str, tuple[Callable[..., Any], list[Any]]]:
    """For each family, a function and its inputs. tanh gives the linear ops a second derivative."""
    rng = np.random.default_rng(0)
    x, W, gamma = rng.normal(size=(2, 4, 6, 5)), rng.normal(size=(4, 4, 3, 3)) / 6, rng.normal(size=4)
    boxes, images = np.array([[1, 0, 5, 4], [-1, 2, 3, 7]]), np.array([1, 0])
    return {
        "convolution": (lambda x, W: F.tanh(F.convolution_2d(x, W, pad=1)), [x, W]),
        "transposed convolution": (lambda x, W: F.tanh(F.deconvolution_2d(x, W, stride=2)), [x, W]),
        "normalization": (lambda x, gamma: F.group_normalization(x, 2, gamma, None), [x, gamma]),
        "max pooling": (lambda x: F.tanh(F.max_pooling_2d(x, 3, 2)), [x]),
        "RoIAlign": (
            lambda x, rois, at: F.tanh(F.roi_average_align_2d(x, rois, at, 3, 0.9)),
            [x, boxes, images],
        ),
        "max RoI pooling": (
            lambda x, rois, at: F.tanh(F.roi_max_pooling_2d(x, rois, at, 2, 1, empty=0)),
            [x, boxes, images],
        ),
        "precise RoI pooling": (
            lambda x, rois, at: F.roi_precise_pooling_2d(x, rois, at, 2, 1),
            [x, boxes * 0.93 + 0.1, images],
        ),
        "RoI-aware pooling": (
            lambda features, points, rois: F.tanh(F.roi_aware_pooling_3d(features, points, rois, 2)),
            [x.reshape(-1, 4), rng.integers(-4, 5, (60, 3)), np.array([[0, 0, -3, 7, 5, 6, 1]])],
        ),
        "linear and loss": (
            lambda x, W, t: F.softmax_cross_entropy(F.linear(x, W), t),
            [x, x.reshape(2, -1) / 60, images],
        ),
    }


def other_kernels() -> dict[str, tuple[Callable[..., Any], list[Any]]]:
    """A function and its inputs for each kernel that has no derivative."""

    def step(weights: minigrad.Variable, gradient: minigrad.Variable) -> Any:
        link: Any = minigrad.Link()
        with link.init_scope():
            link.W = minigrad.Parameter(weights.array)
        link.W.grad = gradient.array
        for name in optimizers.__all__:
            getattr(optimizers, name)().setup(link).update()
        return link.W.array

    values = np.random.default_rng(0).random((2, 100, 2))
    nms_inputs = [np.hstack([*values.cumsum(0)]), values[0, :, 0]]
    return {
        "NMS": (lambda boxes, scores: F.nms(boxes, scores, 0.3), nms_inputs),
        "optimizers": (step, list(values)),
    }


def describe() -> list[Device]:
    """Print the versions, the CPU kernels and the devices. Returns the GPUs."""
    print(f"minigrad {minigrad.__version__}, Python {platform.python_version()}, NumPy {np.__version__}")
    if cpu_kernels() == "numba":
        print(f"cpu: Numba {importlib.metadata.version('numba')} kernels on {threads.pool.size} threads")
    else:
        print("cpu: NumPy kernels")
    try:
        gpus = [Device(i) for i in range(gpu_count())]
    except RuntimeError as error:
        print(f"no GPU: {error}")
        return []
    for gpu in gpus:
        name = gpu.xp.cuda.runtime.getDeviceProperties(gpu.id)["name"].decode()
        print(f"{gpu}: {name}, CuPy {gpu.xp.__version__}")
    return gpus


def passes(title: str, check: Callable[..., None], *arguments: Any, **options: Any) -> bool:
    try:
        check(*arguments, **options)
    except Exception as error:  # A broken install can raise anything, and the other checks must still run.
        print(f"FAILED  {title}: {type(error).__name__}: {error}", flush=True)
        return False
    print(f"ok      {title}", flush=True)
    return True


def check_install() -> bool:
    gpus, results = describe(), []
    for name, (func, inputs) in differentiable_ops().items():
        results.append(passes(f"{name}: second derivatives on the CPU", check_gradients, func, inputs))
    for gpu in gpus:
        for name, (func, inputs) in (differentiable_ops() | other_kernels()).items():
            title = f"{name}: {gpu} equals the CPU"
            results.append(passes(title, assert_cpu_gpu_equal, func, inputs, device=gpu))
    return all(results)
