"""Other names for the modules of `minigrad.detection`. Programs and pickles use them."""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# For each path here, the module of `minigrad.detection` that holds its names.
_MODULES = {
    "applying": "command.applying",
    "boxes": "model.boxes",
    "checkpoint": "command.checkpoint",
    "data": "data.scenes",
    "errors": "errors",
    "images": "data.files",
    "inference": "model.inference",
    "losses": "model.losses",
    "masks": "data.masks",
    "model": "model.network",
    "options": "command.options",
    "outputs": "command.outputs",
    "pictures": "command.pictures",
    "pretrained": "model.pretrained",
    "proposals": "model.proposals",
    "ranks": "training.ranks",
    "reading": "data",
    "reading.coco": "data.coco",
    "reading.dataset": "data.dataset",
    "reading.finder": "data.finder",
    "reading.label_images": "data.label_images",
    "reading.layout": "data.layout",
    "reading.listing": "data.listing",
    "reading.splits": "data.splits",
    "recipes": "model.recipes",
    "run": "command.run",
    "scaling": "training.scaling",
    "scoring": "training.scoring",
    "shapes": "data.shapes",
    "targets": "model.targets",
    "training": "training.trainer",
}
# The names that such a module lacks. A path that has any gets a copy of the module.
_ELSEWHERE = {
    "applying": {"OVERLAY": "data.files.OVERLAY"},
    "images": {
        "MAX_PIXELS": "model.pixels.MAX_PIXELS",
        "inspect": "adapters.inspect",
        "opened": "data.decoding.opened",
        "read_rgb": "adapters.read_rgb",
        "resize": "model.resizing.resize",
        "resize_patch": "model.resizing.resize_patch",
        "turned_upright": "adapters.turned_upright",
    },
    "masks": {"from_labels": "adapters.from_labels"},
    "reading.coco": {"MAX_FILE_BYTES": "data.files.MAX_FILE_BYTES", "parse": "data.files.read_json"},
    "reading.label_images": {"folders": "adapters.folders", "read": "adapters.read_label_images"},
    "reading.layout": {"Reader": "adapters.Reader"},
    "reading.listing": {"composed": "data.files.composed"},
}


def _imported(path: str) -> ModuleType:
    return importlib.import_module(f"{__name__ if path == 'adapters' else 'minigrad.detection'}.{path}")


class _Aliases:
    """Imports a module only when it is asked for, as most of them need an extra."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        known = name.startswith(f"{__name__}.") and name.removeprefix(f"{__name__}.") in _MODULES
        return importlib.util.spec_from_loader(name, self) if known else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        path = module.__name__.removeprefix(f"{__name__}.")
        target = _imported(_MODULES[path])
        if path not in _ELSEWHERE:
            sys.modules[module.__name__] = target
            return
        vars(module).update({name: value for name, value in vars(target).items() if name[0] != "_"})
        for name, place in _ELSEWHERE[path].items():
            home, _, there = place.rpartition(".")
            setattr(module, name, getattr(_imported(home), there))


sys.meta_path.insert(0, _Aliases())
