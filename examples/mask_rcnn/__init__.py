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
    "backbone": "model.backbone",
    "boxes": "model.boxes",
    "checkpoint": "command.checkpoint",
    "data": "data.scenes",
    "errors": "errors",
    "heads": "model.heads",
    "images": "data.images",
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


class _Aliases:
    """Imports a module only when it is asked for, as most of them need an extra."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        known = name.startswith(f"{__name__}.") and name.removeprefix(f"{__name__}.") in _MODULES
        return importlib.util.spec_from_loader(name, self) if known else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        target = _MODULES[module.__name__.removeprefix(f"{__name__}.")]
        sys.modules[module.__name__] = importlib.import_module(f"minigrad.detection.{target}")


sys.meta_path.insert(0, _Aliases())
