"""Image files as arrays of (channels, height, width). Reading one needs Pillow."""

import io
import os
import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from minigrad._errors import bad_value
from minigrad.backends.devices import Array
from minigrad.backends.settings import get_dtype
from minigrad.dataset import DatasetMixin
from minigrad.datasets.views import ConcatenatedDataset


class ImageDataset(DatasetMixin):
    """The images at `paths` below `root`. `paths` is a list, or a UTF-8 text file with one on each line.

    Values and channels are those of the file: a grey image has one channel, and one with a palette gives its
    indexes. `dtype` defaults to `config.dtype`.
    """

    def __init__(self, paths: Any, root: Any = ".", dtype: Any = None) -> None:
        self._paths = list(_lines(paths).values()) if isinstance(paths, str | os.PathLike) else paths
        self._root, self._dtype = root, get_dtype(dtype)

    def __len__(self) -> int:
        return len(self._paths)

    def get_example(self, i: int) -> Array:
        path = os.path.join(self._root, self._paths[i])
        return _decoded(Path(path).read_bytes(), path, self._dtype)


class LabeledImageDataset(DatasetMixin):
    """`(image, label)` for each of `pairs`: a list of (path, integer), or a file of "path label" lines."""

    def __init__(self, pairs: Any, root: Any = ".", dtype: Any = None, label_dtype: Any = np.int32) -> None:
        self._pairs = _pairs(self, pairs) if isinstance(pairs, str | os.PathLike) else pairs
        self._root, self._dtype, self._label_dtype = root, get_dtype(dtype), label_dtype

    def __len__(self) -> int:
        return len(self._pairs)

    def get_example(self, i: int) -> tuple[Array, Array]:
        path, label = self._pairs[i]
        return self._image(path), np.array(label, self._label_dtype)

    def _image(self, path: Any) -> Array:
        return ImageDataset([path], self._root, self._dtype).get_example(0)


class ZippedImageDataset(DatasetMixin):
    """The files of a zip archive, by number or by name. Hidden files, which macOS adds, are left out."""

    def __init__(self, zipfilename: Any, dtype: Any = None) -> None:
        self._file, self._dtype = zipfilename, get_dtype(dtype)
        self._archives: dict[int, zipfile.ZipFile] = {}
        self._paths = [name for name in self._archive().namelist() if re.search(r"(^|/)[^./][^/]*$", name)]

    def __len__(self) -> int:
        return len(self._paths)

    def get_example(self, i: int | str) -> Array:
        name = i if isinstance(i, str) else self._paths[i]
        return _decoded(self._archive().read(name), f"{name} in {self._file}", self._dtype)

    def _archive(self) -> zipfile.ZipFile:
        # A forked process would share the position in the file.
        if os.getpid() not in self._archives:
            self._archives[os.getpid()] = zipfile.ZipFile(self._file)
        return self._archives[os.getpid()]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_archives": {}}


class MultiZippedImageDataset(ConcatenatedDataset):
    """The images of several zip archives in turn."""

    def __init__(self, zipfilenames: Any, dtype: Any = None) -> None:
        super().__init__(*(ZippedImageDataset(name, dtype) for name in zipfilenames))


class LabeledZippedImageDataset(LabeledImageDataset):
    """A `LabeledImageDataset` whose paths are names in a zip archive."""

    def __init__(
        self, zipfilename: Any, labelfilename: Any, dtype: Any = None, label_dtype: Any = np.int32
    ) -> None:
        super().__init__(labelfilename, dtype=dtype, label_dtype=label_dtype)
        self._images = ZippedImageDataset(zipfilename, dtype)

    def _image(self, path: Any) -> Array:
        return self._images.get_example(path)


def _lines(file: Any) -> dict[int, str]:
    lines = map(str.strip, Path(file).read_text("utf-8-sig").splitlines())
    return {number: line for number, line in enumerate(lines, 1) if line}


def _pairs(dataset: DatasetMixin, file: Any) -> list[tuple[str, int]]:
    pairs = []
    for number, line in _lines(file).items():
        if not (match := re.fullmatch(r"(.+?)\s+([-+]?\d+)", line)):
            raise bad_value(type(dataset).__name__, f"line {number} of {file}", "be 'path label'", repr(line))
        pairs.append((match[1], int(match[2])))
    return pairs


def _decoded(data: bytes, name: str, dtype: Any) -> Array:
    from PIL import Image

    try:
        values = np.asarray(Image.open(io.BytesIO(data)))
    except OSError as error:
        raise OSError(f"{name} must be a whole image, got: {error}") from None
    with np.errstate(all="ignore"):
        converted = values.astype(dtype)
    if not np.can_cast(values.dtype, dtype):
        lost = np.isinf(converted) != np.isinf(values) if converted.dtype.kind == "f" else converted != values
        if lost.any():
            rule = f"fit in {converted.dtype}"
            raise bad_value("ImageDataset", f"the values of {name}", rule, values[lost][0])
    return np.atleast_3d(converted).transpose(2, 0, 1)
