"""The real CuPy with no GPU: memory is the host's, and kernels are generated and counted but never run.

So CuPy's own checks of types, strides and arguments judge each call, and no value means anything. CuPy's
Cython modules find each other's C functions in `__pyx_capi__` as they load, so replacing those first
redirects every call. That is private, hence the pinned CuPy.
"""

import collections
import ctypes
import importlib.resources
import sys
import threading
import types
from ctypes import c_int, c_ssize_t, c_uint, py_object

import numpy as np

launches = collections.Counter()  # by the kernel's name
counts = collections.Counter()  # of uploads and waits
sources = set()  # that CuPy would have compiled
problems = []  # that CUDA would have reported. A C callback cannot raise them.

_current, _kernel_names = threading.local(), [None]
_api = ctypes.PyDLL(None)
_api.PyCapsule_GetName.restype, _api.PyCapsule_GetName.argtypes = ctypes.c_void_p, [py_object]
_api.PyCapsule_New.restype, _api.PyCapsule_New.argtypes = py_object, [ctypes.c_void_p] * 3
_api.PyMem_RawMalloc.restype, _api.PyMem_RawMalloc.argtypes = c_ssize_t, [c_ssize_t]


def reset():
    for record in (launches, counts, sources, problems):
        record.clear()


def _redirect(module, name, c_function):
    if old := module.__pyx_capi__.get(name):
        for kept in (old, c_function):
            _api.Py_IncRef(py_object(kept))
        address = ctypes.cast(c_function, ctypes.c_void_p)
        module.__pyx_capi__[name] = _api.PyCapsule_New(address, _api.PyCapsule_GetName(old), None)


def _stub(module, names, function, result=py_object, arguments=()):
    """From C, `function` gets only the leading arguments whose types are given."""
    for name in names.split():
        setattr(module, name, function)
        _redirect(module, name, ctypes.PYFUNCTYPE(result, *arguments)(function))


def _copy(target, source, size, kind, *_):
    ctypes.memmove(target, source, size)
    if kind == 1:
        counts["uploads"] += 1
    elif kind == 2:
        counts["waits"] += 1
        if size in (1, 4, 8) and not any(ctypes.string_at(target, size)):
            ctypes.memset(target, 1, 1)  # So a check of values passes, and a count is not 0.
    else:
        launches["memcpy"] += 1


def _fill(target, value, size, *_):
    ctypes.memset(target, value, size)
    launches["memset"] += 1


def _launch(function, *sizes):
    name, grid, block = _kernel_names[function], sizes[:3], sizes[3:6]
    launches[name] += 1
    if min(*grid, *block) < 1 or np.prod(block) > 1024 or max(grid[1:]) > 65535:
        problems.append(f"{name}: a grid of {grid} with blocks of {block}")


def _find_kernel(module, name):
    _kernel_names.append(name)
    return len(_kernel_names) - 1


def _stub_cuda():
    from cupy_backends.cuda.api import driver, runtime

    def constant(value):
        return lambda *_, **__: value

    # By cudaDeviceAttr: an H100's compute capability, warp, block, grid, shared memory and processors.
    attributes = {75: 9, 76: 0, 10: 32, 1: 1024, 5: 2**31 - 1, 8: 48 << 10, 16: 132}
    properties = {"name": b"stub, not a GPU", "warpSize": 32, "maxGridSize": (2**31 - 1, 65535, 65535)}
    pointers = [c_ssize_t] * 3
    _stub(runtime, "getDevice", lambda: getattr(_current, "id", 0), c_int)
    _stub(runtime, "setDevice", lambda id: setattr(_current, "id", id), arguments=[c_int])
    _stub(runtime, "getDeviceCount", constant(2), c_int)
    _stub(runtime, "deviceGetAttribute", lambda key, _: attributes.get(key, 0), c_int, [c_int, c_int])
    _stub(runtime, "getDeviceProperties", constant(properties))
    _stub(runtime, "runtimeGetVersion driverGetVersion", constant(12090), c_int)
    _stub(runtime, "streamIsCapturing deviceCanAccessPeer", constant(0), c_int)
    _stub(runtime, "eventQuery streamQuery", constant(0))
    _stub(runtime, "eventCreate eventCreateWithFlags", constant(1), c_ssize_t)
    _stub(runtime, "eventRecord streamWaitEvent _ensure_context _deviceEnsurePeerAccess", constant(None))
    _stub(runtime, "deviceSynchronize streamSynchronize eventSynchronize", constant(None))
    _stub(runtime, "pointerGetMemoryType", constant(2), c_int)
    _stub(runtime, "pointerGetAttributes", constant(runtime.PointerAttributes(0, 0, 0, 0)))
    _stub(runtime, "hostAlloc", lambda size, *_: _api.PyMem_RawMalloc(size), c_ssize_t, [c_ssize_t])
    _stub(runtime, "memcpy memcpyAsync", _copy, arguments=[*pointers, c_int])
    _stub(runtime, "memset memsetAsync", _fill, arguments=[c_ssize_t, c_int, c_ssize_t])
    _stub(driver, "launchKernel", _launch, arguments=[c_ssize_t, *[c_uint] * 6])
    _stub(driver, "moduleLoadData ctxGetCurrent", constant(1), c_ssize_t)
    _stub(driver, "moduleGetFunction", _find_kernel, c_ssize_t, [c_ssize_t, py_object])
    _stub(driver, "funcGetAttribute", constant(1024), c_int)
    # Destructors call these as the interpreter exits, when no Python may run. Any object is a fine answer.
    for module, name in (runtime, "eventDestroy"), (runtime, "freeHost"), (driver, "moduleUnload"):
        setattr(module, name, id)
        _redirect(module, name, _api.PyLong_FromVoidPtr)


class _Blas(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        if name.startswith("CUBLAS"):
            return sum(map(ord, name))

        def call(*_):
            launches[name] += "gemm" in name
            return 1

        return call

    CUBLAS_OP_N, CUBLAS_OP_T = 0, 1

    def gemmEx(self, handle, transa, transb, m, n, k, *operands):
        launches["gemm"] += 1
        leading = operands[3], operands[6], operands[10]
        if any(
            given < max(least, 1)
            for given, least in zip(leading, (k if transa else m, n if transb else k, m))
        ):
            problems.append(f"gemm of {m, n, k}: leading dimensions of {leading}")


def install():
    if "cupy" in sys.modules:
        raise RuntimeError("the stub must be installed before anything imports CuPy")
    nvrtc = importlib.resources.files("nvidia.cuda_nvrtc") / "lib" / "libnvrtc.so.12"
    ctypes.CDLL(str(nvrtc), ctypes.RTLD_GLOBAL)
    _stub_cuda()
    from cupy_backends.cuda import libs

    libs.cublas = sys.modules[f"{libs.__name__}.cublas"] = _Blas("cublas")
    import cupy
    from cupy import cuda

    def allocate(size):
        # Zeros, so that nothing that is read back is garbage.
        memory = np.zeros(size + 512, np.uint8)
        start = memory.ctypes.data + -memory.ctypes.data % 512
        return cuda.MemoryPointer(cuda.UnownedMemory(start, size, memory, cuda.Device().id), 0)

    def compile_module(source, *_, **options):
        sources.add(source)
        module = cuda.function.Module()
        module.load(b"stub")
        module._set_mapping({name: name for name in options.get("name_expressions") or ()})
        return module

    def sort(*_):
        launches["sort"] += 1

    cupy.cuda.compiler._compile_module_with_cache = compile_module
    cuda.thrust.sort = cuda.thrust.argsort = sort
    cuda.set_allocator(allocate)
    cupy._core.set_routine_accelerators([])  # CUB's reductions are compiled into CuPy, and need a driver.
