"""Numba's cache on disk, when it is damaged, cannot be written or has two writers."""

import errno
from pathlib import Path

import numba
import numpy as np
import pytest

from minigrad.backends.compiler import kernel


def double(x):
    return x * 2


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return lambda: sorted(path for path in tmp_path.rglob("*") if path.is_file())


def was_cached(value=1.5):
    """Runs the kernel as a new process would."""
    compiled = kernel(double)
    assert compiled(value) == 2 * value
    return bool(compiled.stats.cache_hits)


def flip_a_bit(content):
    return content[:999] + bytes([content[999] ^ 1]) + content[1000:]


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-9], lambda b: bytes(len(b)), flip_a_bit])
def test_a_damaged_file_is_replaced(files, damage):
    assert not was_cached()
    (path,) = files()
    path.write_bytes(damage(path.read_bytes()))
    assert [was_cached(), was_cached()] == [False, True]


def test_a_full_disk_leaves_nothing_behind(files, monkeypatch):
    def replace(partial, target):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "replace", replace)
    assert (was_cached(), files()) == (False, [])


def test_two_writers_that_each_found_the_cache_empty(files):
    was_cached(1.5)
    (first,) = files()
    content = first.read_bytes()
    first.unlink()
    was_cached(np.int8(3))
    (second,) = files()
    first.write_bytes(content)
    assert was_cached(1.5) and was_cached(np.int8(3))
    second.write_bytes(content)  # Not even a file under another's name is run.
    assert not was_cached(np.int8(3))
