"""Saving and loading links and optimizers as npz files, with Chainer's keys."""

from minigrad.serializers.loading import load_npz
from minigrad.serializers.saving import save_npz

__all__ = ["load_npz", "save_npz"]
