"""The calls of cuDNN that minigrad makes, played by NumPy on the simulator's memory."""

import ctypes
import functools
import itertools

import numpy as np

from .machine import SimulatorError, machine

WORKSPACE = 1024


class Library:
    def __init__(self):
        self.objects, self.numbers = {}, itertools.count(1)

    def __getattr__(self, name):
        """cudnnSetConvolutionMathType(...) is _Set(..., kind="ConvolutionMathType")."""
        verb = next(
            verb for verb in ("Create", "Destroy", "Set", "Get", "") if name.startswith(f"cudnn{verb}")
        )
        return functools.partial(getattr(self, f"_{verb or 'run'}"), kind=name.removeprefix(f"cudnn{verb}"))

    def _Create(self, reference, kind):
        reference._obj.value = next(self.numbers)
        self.objects[reference._obj.value] = {"device": machine.current.stack[-1]}

    def _Destroy(self, pointer, kind):
        del self.objects[pointer.value]

    def _Set(self, pointer, *values, kind):
        self.objects[pointer.value][kind] = values

    def _Get(self, *arguments, kind):
        arguments[-1]._obj.value = WORKSPACE

    def _array(self, descriptor, pointer):
        """(N, C, ...) over channels-last memory."""
        fields = self.objects[descriptor.value]
        if "FilterNdDescriptor" in fields:
            data_type, layout, rank, shape = fields["FilterNdDescriptor"]
        else:
            layout, data_type, rank, shape = fields["TensorNdDescriptorEx"]
        if layout != 1 or not 4 <= rank == len(shape) <= 5 or pointer.value % 16:
            raise SimulatorError("cuDNN was given a layout, a rank or an address that it would refuse")
        dtype, (n, channels, *size) = np.dtype({0: "f4", 2: "f2"}[data_type]), shape
        memory = (ctypes.c_char * (int(np.prod(shape)) * dtype.itemsize)).from_address(pointer.value)
        return np.moveaxis(np.frombuffer(memory, dtype).reshape(n, *size, channels), -1, 1)

    def _run(
        self, handle, _, of_a, a, of_b, b, convolution, algorithm, workspace, size, __, of_out, out, kind
    ):
        if self.objects[handle.value]["device"] != machine.current.stack[-1] or size.value < WORKSPACE:
            raise SimulatorError("cuDNN was given another device's handle, or too little workspace")
        machine.launches[f"cudnn{kind}"] += 1
        names = {"ConvolutionForward": "xWy", "ConvolutionBackwardData": "Wyx"}.get(kind, "xyW")
        arrays = dict(zip(names, map(self._array, (of_a, of_b, of_out), (a, b, out))))
        result, arrays[names[2]] = arrays[names[2]], np.zeros(arrays[names[2]].shape)
        x, W, y = (arrays[name].astype(float) for name in "xWy")

        fields = self.objects[convolution.value]
        (_, pad, stride, dilate, *_), (groups,) = (
            fields["ConvolutionNdDescriptor"],
            fields["ConvolutionGroupCount"],
        )
        pad, stride, dilate, ksize = map(np.array, (pad, stride, dilate, W.shape[2:]))
        if tuple((x.shape[2:] + 2 * pad - (ksize - 1) * dilate - 1) // stride + 1) != y.shape[2:]:
            return 2000  # CUDNN_STATUS_BAD_PARAM
        padded = np.pad(x, [(0, 0), (0, 0), *zip(pad, pad)])
        for group, tap in itertools.product(range(groups), np.ndindex(*ksize)):
            cells = map(slice, tap * dilate, tap * dilate + (np.array(y.shape[2:]) - 1) * stride + 1, stride)
            inputs, outputs = (slice(group * n, (group + 1) * n) for n in (W.shape[1], len(W) // groups))
            under, weights, above = padded[:, inputs, *cells], W[outputs, :, *tap], y[:, outputs]
            if names[2] == "y":
                above += np.einsum("nc...,oc->no...", under, weights)
            elif names[2] == "x":
                under += np.einsum("no...,oc->nc...", above, weights)
            else:
                weights += np.einsum("no...,nc...->oc...", above, under).reshape(*weights.shape, -1).sum(2)
        result[...] = {"x": padded[:, :, *map(slice, pad, pad + x.shape[2:])], "W": W, "y": y}[names[2]]
