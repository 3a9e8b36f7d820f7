"""Every setting of a model and of its training."""

import dataclasses
from typing import Any

ANCHOR_RATIOS = (0.5, 1.0, 2.0)  # height over width


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The defaults are the reference recipe. What is not here is fixed at torchvision's default."""

    # Backbone: a ResNet. A pretrained one has its first layer and its batch norms frozen.
    widths: tuple[int, ...] = (64, 128, 256, 512)
    blocks: int | tuple[int, ...] = 2  # in every stage, or in each
    pretrained: bool = True

    channels: int = 128  # of the pyramid, the proposal network and the mask head
    anchor_sizes: tuple[int, ...] = (8, 16, 32, 64, 128)
    proposals_per_level: int = 1000
    train_proposals: int = 500
    test_proposals: int = 1000

    box_hidden: int = 512
    boxes_per_image: int = 128
    detections_per_image: int = 400
    mask_convolutions: int = 4
    mask_groups: int = 16  # 0 leaves the group norms out.
    # False is torchvision's geometry: RoIAlign is half a cell off, and masks are pasted at whole pixels.
    aligned: bool = False

    image_size: int = 0  # Images are resized to this longer side. 0 leaves them as they are.
    batch_size: int = 2
    crop: int = 256
    steps: int = 500
    warmup: int = 50
    learning_rate: float = 1e-3

    anchor_ratios: tuple[float, ...] = ANCHOR_RATIOS
    bottleneck: bool = False  # ResNet-50's kind of block
    # If not 0, images are resized as torchvision does it: to this shorter side, but to `image_size` at most.
    shorter_side: int = 0


BACKBONES: dict[str, dict[str, Any]] = {
    "resnet18": {"widths": (64, 128, 256, 512), "blocks": 2, "bottleneck": False, "pretrained": True},
    "resnet50": {
        "widths": (256, 512, 1024, 2048),
        "blocks": (3, 4, 6, 3),
        "bottleneck": True,
        "pretrained": True,
    },
}

RECIPES = {
    "reference": Recipe(),
    "aligned": Recipe(aligned=True),
    "small": Recipe(
        widths=(24, 48, 64, 96),
        blocks=1,
        pretrained=False,
        channels=32,
        anchor_sizes=(16, 32, 64, 128, 256),
        proposals_per_level=200,
        train_proposals=100,
        test_proposals=100,
        box_hidden=128,
        boxes_per_image=48,
        detections_per_image=50,
        mask_convolutions=2,
        mask_groups=4,
        aligned=True,
        crop=96,
        steps=1100,
        learning_rate=2e-3,
    ),
}
