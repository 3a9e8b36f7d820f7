"""minigrad under the name `chainer`, with stubs for what programs import and do not use."""

import contextlib
import importlib
import sys
import types
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any, NoReturn

from minigrad._errors import CHAINERX, out_of_scope
from minigrad.compat.chainer import absent, paths

_DOWNLOADS = "cache_or_load_file cached_download get_dataset_directory get_dataset_root set_dataset_root"
# For each module, why its stubs cannot be called, and their names.
_STUBS = {
    "dataset": (absent.DOWNLOADS, _DOWNLOADS),
    "dataset.download": (absent.DOWNLOADS, _DOWNLOADS),
    "datasets": (absent.DOWNLOADS, absent.DATA_SETS),
    "testing": (absent.TESTS, "parameterize product product_dict run_module"),
    "testing.attr": (absent.TESTS, "_dummy_callable check_available cudnn gpu multi_gpu slow"),
}


def install_as_chainer() -> None:
    minigrad = sys.modules["minigrad"]
    if sys.modules.get("chainer") is minigrad:
        return
    if sys.modules.get("chainer") is not None:
        raise RuntimeError("install: Chainer itself has been imported already. Call install() before that")
    for name in ("extensions", "trainer", "trigger", "triggers", "updater", "updaters", "util"):
        importlib.import_module(f"minigrad.training.{name}")
    paths.enable()  # Again, for the packages that are loaded now.
    for path, (reason, names) in _STUBS.items():
        if (module := sys.modules.get(f"minigrad.{path}")) is None:
            module = sys.modules[f"minigrad.{path}"] = types.ModuleType(f"minigrad.{path}")
            package, name = path.split(".")
            setattr(getattr(minigrad, package), name, module)
        vars(module).update({name: _stub(f"chainer.{path}.{name}", reason) for name in names.split()})
    sys.modules["chainerx"] = _chainerx()
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "minigrad":
            sys.modules[name.replace("minigrad", "chainer", 1)] = module
    sys.meta_path.insert(0, _Finder())
    # Chainer imports it, and programs that import only PIL count on that.
    with contextlib.suppress(ImportError):
        importlib.import_module("PIL.Image")


class _Finder:
    """The finder of each `chainer.x` that is not loaded yet, which becomes an alias of `minigrad.x`."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not name.startswith("chainer."):
            return None
        return ModuleSpec(name, paths.AliasLoader(name.replace("chainer", "minigrad", 1)))


def _stub(name: str, reason: absent.Reason) -> Callable[..., NoReturn]:
    def stub(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(out_of_scope(name, reason))

    return stub


def _chainerx() -> types.ModuleType:
    """A stub of `chainerx`. Programs ask whether it is available, and compare modules and arrays with it."""

    def no_attribute(name: str) -> NoReturn:
        raise AttributeError(out_of_scope(f"chainerx.{name}", CHAINERX))

    module = types.ModuleType("chainerx")
    ndarray = type("ndarray", (), {"__new__": _stub("chainerx.ndarray", CHAINERX)})
    vars(module).update(is_available=lambda: False, ndarray=ndarray, __getattr__=no_attribute)
    return module
