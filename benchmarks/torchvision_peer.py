"""The example's reference recipe, built from torchvision's own Mask R-CNN."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torchvision.models import detection, resnet18
from torchvision.models.detection import backbone_utils, faster_rcnn, mask_rcnn
from torchvision.ops import FrozenBatchNorm2d

from minigrad.detection.data.scenes import Dataset, random_crop
from minigrad.detection.model import converting
from minigrad.detection.model.heads import BOX_BINS
from minigrad.detection.model.network import MaskRCNN
from minigrad.detection.model.recipes import Recipe
from minigrad.detection.model.targets import Example
from minigrad.detection.training.trainer import learning_rate


def build(model: MaskRCNN, channels_last: bool) -> Any:
    """torchvision's version of `model`, with the same weights."""
    recipe, classes = model.recipe, len(model.class_names) + 1
    channels, layers = recipe.channels, {f"layer{i + 1}": str(i) for i in range(4)}
    resnet = resnet18(norm_layer=FrozenBatchNorm2d)
    resnet.conv1.requires_grad_(False)
    peer = detection.MaskRCNN(
        backbone_utils.BackboneWithFPN(resnet, layers, list(recipe.widths), channels),
        rpn_anchor_generator=detection.rpn.AnchorGenerator(
            [(n,) for n in recipe.anchor_sizes], [(0.5, 1, 2)] * 5
        ),
        rpn_pre_nms_top_n_train=recipe.proposals_per_level,
        rpn_pre_nms_top_n_test=recipe.proposals_per_level,
        rpn_post_nms_top_n_train=recipe.train_proposals,
        rpn_post_nms_top_n_test=recipe.test_proposals,
        box_head=faster_rcnn.TwoMLPHead(channels * BOX_BINS**2, recipe.box_hidden),
        box_predictor=faster_rcnn.FastRCNNPredictor(recipe.box_hidden, classes),
        box_batch_size_per_image=recipe.boxes_per_image,
        box_detections_per_img=recipe.detections_per_image,
        mask_head=mask_rcnn.MaskRCNNHeads(
            channels,
            [channels] * recipe.mask_convolutions,
            1,
            lambda n: torch.nn.GroupNorm(recipe.mask_groups, n),
        ),
        mask_predictor=mask_rcnn.MaskRCNNPredictor(channels, channels, classes),
    )
    peer.transform.resize = lambda image, target=None: (image, target)  # The recipe does not resize.
    peer.load_state_dict({name: torch.tensor(array) for name, array in converting.state_dict(model).items()})
    return peer.to(memory_format=torch.channels_last) if channels_last else peer


def train(peer: Any, recipe: Recipe, dataset: Dataset, seed: int) -> Iterator[dict[str, float]]:
    """The example's training loop, on the same crops."""
    torch.manual_seed(seed)
    crops, _ = np.random.default_rng(seed).spawn(2)
    optimizer = torch.optim.Adam([param for param in peer.parameters() if param.requires_grad])
    for step in range(recipe.steps):
        batch = [random_crop(dataset, recipe.crop, crops) for _ in range(recipe.batch_size)]
        loss: Any = sum(
            peer([as_tensor(example.image) for example in batch], list(map(_target, batch))).values()
        )
        loss.backward()
        optimizer.param_groups[0]["lr"] = learning_rate(recipe, step)
        optimizer.step()
        optimizer.zero_grad()
        yield {"total": loss.item()}


def as_tensor(image: Any) -> Any:
    return torch.tensor(image.copy()).permute(2, 0, 1) / 255


def _target(example: Example) -> dict[str, Any]:
    return {
        "boxes": torch.tensor(example.boxes[:, [1, 0, 3, 2]]),
        "labels": torch.tensor(example.labels),
        "masks": torch.tensor(example.masks, dtype=torch.uint8),
    }
