"""A model from the state dict of torchvision's `maskrcnn_resnet50_fpn`."""

import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import UserError, note
from . import pretrained
from .backbone import NORM_EPS
from .boxes import Array
from .heads import BOX_BINS
from .network import MaskRCNN
from .recipes import BACKBONES, Recipe

TORCHVISION = Recipe(
    **BACKBONES["resnet50"],
    channels=256,
    anchor_sizes=(32, 64, 128, 256, 512),
    box_hidden=1024,
    detections_per_image=100,
    mask_groups=0,
    image_size=1333,
    shorter_side=800,
    # For training further. More would undo what the weights have learnt.
    learning_rate=1e-4,
    flips="horizontal",
)
# By category id, from 1. COCO leaves ten of its ids unused.
COCO_CLASSES = (
    "person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,,stop sign,"
    "parking meter,bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,,backpack,umbrella,,,"
    "handbag,tie,suitcase,frisbee,skis,snowboard,sports ball,kite,baseball bat,baseball glove,skateboard,"
    "surfboard,tennis racket,bottle,,wine glass,cup,fork,knife,spoon,bowl,banana,apple,sandwich,orange,"
    "broccoli,carrot,hot dog,pizza,donut,cake,chair,couch,potted plant,bed,,dining table,,,toilet,,tv,laptop,"
    "mouse,remote,keyboard,cell phone,microwave,oven,toaster,sink,refrigerator,,book,clock,vase,scissors,"
    "teddy bear,hair drier,toothbrush"
)
_SCORES = "roi_heads.box_predictor.cls_score.bias"
# The published weights have the keys of torchvision before 0.13, and parallel training adds a prefix.
_RENAMINGS: list[tuple[str, Any]] = [
    (r"^(module\.|_orig_mod\.)+", ""),
    (r"(_blocks\.\d)\.(?=weight|bias)", r"\1.0."),
    (r"^rpn\.head\.conv\.(?=weight|bias)", "rpn.head.conv.0.0."),
    (r"\.mask_fcn(\d)\.", lambda match: f".{int(match[1]) - 1}.0."),
]


def convert(file: Path, class_names: list[str] | None, min_size: int, max_size: int, eps: float) -> MaskRCNN:
    """The model in `file`. A state dict lacks the image sizes and the batch norms' eps, so pass those."""
    stored = {}
    for name, array in _read(file).items():
        for pattern, replacement in _RENAMINGS:
            name = re.sub(pattern, replacement, name)
        if not name.endswith("num_batches_tracked"):
            stored[name] = array
    if _SCORES not in stored or stored[_SCORES].ndim != 1 or not 2 <= len(stored[_SCORES]) <= 5001:
        raise UserError(
            f"{file} must be a state dict of maskrcnn_resnet50_fpn, with a score a class in {_SCORES}"
        )
    recipe = dataclasses.replace(TORCHVISION, shorter_side=min_size, image_size=max_size)
    model = MaskRCNN(recipe, _class_names(file, class_names, len(stored[_SCORES]) - 1))
    if eps == NORM_EPS and len(model.class_names) == len(COCO_CLASSES.split(",")):
        note("If these are torchvision's COCO_V1 weights, pass --eps 0, as it runs them with that.")
    arrays = {name: array for name, array, _ in _arrays(model)}
    pretrained.check_fit(file, stored, arrays, "maskrcnn_resnet50_fpn")
    if surplus := [name for name in stored if name not in arrays]:
        raise UserError(f"{file} does not fit maskrcnn_resnet50_fpn, which has no {surplus[0]}")
    for name, array, index in _arrays(model):
        array[index] = stored[name]
    for name, variance in arrays.items():
        if name.endswith("running_var") and eps != NORM_EPS:
            with np.errstate(all="ignore"):
                correction = np.sqrt((variance + NORM_EPS) / (variance + eps))
                arrays[name.replace("running_var", "weight")] *= correction
    if bad := [name for name, array in arrays.items() if not np.isfinite(array).all()]:
        raise UserError(f"{file} must give finite weights, but {bad[0]} is not")
    return model


def state_dict(model: MaskRCNN) -> dict[str, Array]:
    """The weights, as torchvision names and orders them."""
    return {name: array[index] for name, array, index in _arrays(model)}


def _arrays(model: MaskRCNN) -> Iterator[tuple[str, Array, Any]]:
    """torchvision's name for each of the model's arrays, and the index that puts it in that order."""
    for name, array in pretrained.named_arrays(model.resnet):
        yield f"backbone.body.{name}", array, ...
    rpn, box, mask = model.proposal_head, model.box_head, model.mask_head
    links = {
        **{f"backbone.fpn.inner_blocks.{i}.0": link for i, link in enumerate(model.pyramid.inner)},
        **{f"backbone.fpn.layer_blocks.{i}.0": link for i, link in enumerate(model.pyramid.outer)},
        "rpn.head.conv.0.0": rpn.conv,
        "rpn.head.cls_logits": rpn.conf,
        "rpn.head.bbox_pred": rpn.loc,
        "roi_heads.box_head.fc6": box.fc1,
        "roi_heads.box_head.fc7": box.fc2,
        "roi_heads.box_predictor.cls_score": box.conf,
        "roi_heads.box_predictor.bbox_pred": box.loc,
        **{f"roi_heads.mask_head.{i}.0": link for i, link in enumerate(mask.convs)},
        **{f"roi_heads.mask_head.{i}.1": link for i, link in enumerate(mask.norms)},
        "roi_heads.mask_predictor.conv5_mask": mask.up,
        "roi_heads.mask_predictor.mask_fcn_logits": mask.seg,
    }
    for name, link in links.items():
        for param in link.params():
            index: Any = ...
            if link.name == "loc":
                index = np.arange(len(param)) ^ 1  # torchvision's codes have x before y.
            elif param is box.fc1.W:
                # It flattens a box's features channels first.
                index = slice(None), np.arange(param.shape[1]).reshape(BOX_BINS**2, -1).T.ravel()
            yield f"{name}.{'weight' if param.name in ('W', 'gamma') else 'bias'}", param.array, index


def _class_names(file: Path, given: list[str] | None, count: int) -> list[str]:
    if given is not None:
        if len(given) != count or len(set(given) - {""}) != count:
            raise UserError(
                f"--classes must be {count:,} different names, one for each class of {file} but the "
                f"background, got {len(set(given) - {''}):,} among {len(given):,}"
            )
        return given
    if count == len(names := COCO_CLASSES.split(",")):
        note(f"The {count} classes are taken to be COCO's. --classes names others.")
        return [name or f"unused {number}" for number, name in enumerate(names, 1)]
    note("The classes are only numbered. --classes names them.")
    return [f"class {number}" for number in range(1, count + 1)]


def _read(file: Path) -> dict[str, Array]:
    if file.suffix.lower() == ".safetensors":
        return pretrained.read_safetensors(file, "the weights")
    try:
        import torch
    except ModuleNotFoundError:
        raise UserError(
            f"reading {file} needs torch. Install it, or save the weights as .safetensors"
        ) from None
    try:
        content = torch.load(file, map_location="cpu", weights_only=True)
    except OSError as error:
        raise UserError(f"{file} cannot be read: {error.strerror or error}") from None
    except Exception:  # Unpickling can raise anything, and torch's own message advises an unsafe load.
        raise UserError(
            f"{file} must be a whole file of tensors alone, as torch.save(model.state_dict(), file) writes. "
            "Other objects are not loaded, since that could run their code"
        ) from None
    # A training checkpoint holds the state dict beside other things.
    for key in ("model", "state_dict", "model_state_dict"):
        if isinstance(content, dict) and isinstance(content.get(key), dict):
            content = content[key]
    items = content.items() if isinstance(content, dict) else ()
    return {str(name): value.detach().float().numpy() for name, value in items if torch.is_tensor(value)}
