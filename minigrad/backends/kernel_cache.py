"""Compiled kernels on disk. Whatever is wrong with the cache, a kernel is compiled again and the op goes on.

Numba's own files have an index that numbers the others. Two processes can give one number to two signatures,
and a damaged file is unpickled and run. Here each signature has one file, named after it, with a checksum.
"""

import contextlib
import hashlib
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.serialize import dumps

from minigrad.backends.replacing import replacing


class KernelCache(FunctionCache):  # type: ignore[misc]
    """Numba's cache with our own files. It keeps Numba's folder, and its key of signature and processor."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        stamp = numba.__version__, self._impl.locator.get_source_stamp()
        self._cache_file = Files(Path(self.cache_path), self._impl.filename_base, repr(stamp))

    def save_overload(self, sig: Any, data: Any) -> None:
        with contextlib.suppress(OSError):  # A full disk, or a folder that can no longer be written.
            super().save_overload(sig, data)


class Files:
    """A file for each key. The checksum covers `stamp`, so a file of an older source is a cache miss."""

    def __init__(self, folder: Path, name: str, stamp: str) -> None:
        self.folder, self.name, self.stamp = folder, name, stamp

    def load(self, key: Any) -> Any:
        try:
            content = self._path(key).read_bytes()
        except OSError:
            return None
        checksum, body = content[:32], content[32:]
        if checksum != self._checksum(body):
            return None
        saved_key, data = pickle.loads(body)
        return data if saved_key == key else None

    def save(self, key: Any, data: Any) -> None:
        body = dumps((key, data))
        with replacing(self._path(key), sync=False) as file:  # The checksum detects a cut file.
            file.write(self._checksum(body) + body)

    def _path(self, key: Any) -> Path:
        return self.folder / f"{self.name}.{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.nbc"

    def _checksum(self, body: bytes) -> bytes:
        return hashlib.sha256(self.stamp.encode() + body).digest()
