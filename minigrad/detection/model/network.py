"""The whole detector, and its file."""

import dataclasses
import io
import json
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import minigrad
from minigrad import Variable, cuda, serializers

from ..errors import UserError
from .backbone import FeaturePyramid, ResNet
from .boxes import Array
from .heads import BoxHead, MaskHead, ProposalHead
from .proposals import make_anchors, propose
from .recipes import Recipe

# Format 1 lacks the image size, the category ids and the training images. Every format must go on opening.
FORMAT_VERSION = 2

# ImageNet's, for pixels from 0 to 255.
MEAN = 255 * np.array([0.485, 0.456, 0.406], np.float32)
DEVIATION = 255 * np.array([0.229, 0.224, 0.225], np.float32)


class FirstStage(NamedTuple):
    levels: list[Variable]
    anchors: list[Array]  # by level
    logits: Variable
    codes: Variable
    proposals: list[Array]  # by image


class MaskRCNN(minigrad.Chain):
    """Label 0 is the background, and label i is `class_names[i - 1]`.

    Images, boxes and labels are given and returned on the host, whichever device the weights are on.
    """

    def __init__(self, recipe: Recipe, class_names: list[str]) -> None:
        super().__init__()
        self.recipe, self.class_names = recipe, class_names
        with self.init_scope():
            self.resnet = ResNet(recipe)
            self.pyramid = FeaturePyramid(recipe)
            self.proposal_head = ProposalHead(recipe)
            self.box_head = BoxHead(recipe, len(class_names) + 1)
            self.mask_head = MaskHead(recipe, len(class_names) + 1)
        # Saved beside the weights, so that the file alone can rebuild the model.
        self.add_persistent("settings", "")
        self.record_data(list(range(1, len(class_names) + 1)), [])

    def record_data(self, category_ids: list[Any], trained_on: list[str]) -> None:
        """Keep each class's id in the annotations, and the digest of each training image."""
        self.category_ids, self.trained_on = category_ids, trained_on
        self.settings = json.dumps(
            {
                "format": FORMAT_VERSION,
                "recipe": dataclasses.asdict(self.recipe),
                "class_names": self.class_names,
                "category_ids": category_ids,
                "trained_on": trained_on,
            }
        )

    def propose(self, images: Array) -> FirstStage:
        """Features and proposals for RGB bytes of (N, H, W, 3)."""
        recipe, size = self.recipe, images.shape[1:3]
        padded = np.pad((images - MEAN) / DEVIATION, [(0, 0), *((0, -n % 32) for n in size), (0, 0)])
        pixels = self.device.send(padded.astype(self.resnet.stem.conv.W.dtype, copy=False))
        levels = self.pyramid(self.resnet(pixels.transpose(0, 3, 1, 2)))
        anchors = make_anchors(padded.shape[1:3], [x.shape[2:] for x in levels], recipe.anchor_sizes)
        logits, codes = self.proposal_head(levels)
        total = recipe.train_proposals if minigrad.config.train else recipe.test_proposals
        proposals = [
            propose(anchors, image_logits, image_codes, size, recipe.proposals_per_level, total, self.device)
            for image_logits, image_codes in zip(*cuda.to_cpu([logits.array, codes.array]))
        ]
        return FirstStage(levels, anchors, logits, codes, proposals)


def load_model(file: Path, content: bytes | None = None) -> MaskRCNN:
    """Rebuild a model from the file that `serializers.save_npz` wrote, or from that file's `content`."""
    try:
        with open(file, "rb") if content is None else io.BytesIO(content) as stream:
            with zipfile.ZipFile(stream) as archive, archive.open("settings.npy") as entry:
                settings = json.loads(np.lib.format.read_array(entry).item())
            if settings["format"] not in range(1, FORMAT_VERSION + 1):
                raise UserError(
                    f"{file} must have a format up to {FORMAT_VERSION}, got {settings['format']}. "
                    "Use the version of the example that wrote it, or a later one"
                )
            fields: dict[str, Any] = {
                name: tuple(value) if isinstance(value, list) else value
                for name, value in settings["recipe"].items()
            }
            model = MaskRCNN(Recipe(**fields), settings["class_names"])
            stream.seek(0)
            serializers.load_npz(stream, model)
    except OSError as error:
        raise UserError(f"{file} cannot be read: {error.strerror}") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{file} must be a Mask R-CNN that `train` wrote, got: {error}") from None
    model.record_data(settings.get("category_ids", model.category_ids), settings.get("trained_on", []))
    return model
