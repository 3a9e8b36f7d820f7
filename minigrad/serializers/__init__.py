"""Saving and loading links and optimizers as npz files, with Chainer's keys."""

from minigrad.serializers.loading import load_npz
from minigrad.serializers.protocol import Deserializer, Serializer
from minigrad.serializers.saving import save_npz

__all__ = ["Deserializer", "Serializer", "load_npz", "save_npz"]
