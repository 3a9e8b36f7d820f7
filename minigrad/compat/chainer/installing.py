"""minigrad under the name `chainer`, with stand-ins for what programs import and do not use."""

import contextlib
import importlib
import importlib.abc
import importlib.machinery
import sys
import types
from collections.abc import Callable
from typing import Any, NoReturn

from minigrad.compat.chainer import absent, paths

_DOWNLOADS = "cache_or_load_file cached_download get_dataset_directory get_dataset_root set_dataset_root"
# For each module, why its stand-ins cannot be called, and their names.
_STAND_INS = {
    "dataset": (absent.DOWNLOADS, _DOWNLOADS),
    "dataset.download": (absent.DOWNLOADS, _DOWNLOADS),
    "datasets": (absent.DOWNLOADS, absent.DATA_SETS),
    "testing": (absent.TESTS, "parameterize product product_dict run_module"),
    "testing.attr": (absent.TESTS, "_dummy_callable check_available cudnn gpu multi_gpu slow"),
}


def take_name() -> None:
    minigrad = sys.modules["minigrad"]
    if sys.modules.get("chainer") is minigrad:
        return
    if sys.modules.get("chainer") is not None:
        raise RuntimeError("install: Chainer itself has been imported already. Call install() before that")
    paths.add_training_paths()
    for path, (reason, names) in _STAND_INS.items():
        if (module := sys.modules.get(f"minigrad.{path}")) is None:
            paths.register(f"minigrad.{path}", module := types.ModuleType(f"minigrad.{path}"))
        vars(module).update({name: _refusing(f"chainer.{path}.{name}", reason) for name in names.split()})
    sys.modules["chainerx"] = _chainerx()
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "minigrad":
            sys.modules[name.replace("minigrad", "chainer", 1)] = module
    sys.meta_path.insert(0, _Aliases())
    # Chainer imports it, and programs that import only PIL count on that.
    with contextlib.suppress(ImportError):
        importlib.import_module("PIL.Image")


class _Aliases(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """For the modules that are loaded later. Python would run their files again under the new name."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if not name.startswith("chainer."):
            return None
        module = importlib.import_module(name.replace("chainer", "minigrad", 1))
        return importlib.machinery.ModuleSpec(name, self, loader_state=module)

    def exec_module(self, module: Any) -> None:
        sys.modules[module.__name__] = module.__spec__.loader_state


def _refusing(name: str, reason: absent.Reason) -> Callable[..., NoReturn]:
    def stand_in(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(absent.message(name, reason))

    return stand_in


def _chainerx() -> types.ModuleType:
    """Programs ask whether it is available, whether their `xp` is it, and whether an array is one of its."""

    def no_attribute(name: str) -> NoReturn:
        raise AttributeError(absent.message(f"chainerx.{name}", absent.CHAINERX))

    module = types.ModuleType("chainerx")
    ndarray = type("ndarray", (), {"__new__": _refusing("chainerx.ndarray", absent.CHAINERX)})
    vars(module).update(is_available=lambda: False, ndarray=ndarray, __getattr__=no_attribute)
    return module
