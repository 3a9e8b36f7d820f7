"""Generated images of overlapping shapes, for training with no data at hand."""

from typing import Any

import numpy as np

from ..model.boxes import Array
from ..model.patches import Patch
from .scenes import Scene

SIZE = 96


class Shapes:
    """Image i depends on `stream` and i alone, so two streams share no image.

    `awkward` adds what is hard to count: tall, thin rods, and spots that lie inside other shapes.
    """

    awkward = False

    def __init__(self, count: int, stream: int, awkward: bool = False) -> None:
        self.count, self.stream, self.awkward = count, stream, awkward
        self.class_names = ["disc", "square", "triangle", *(["rod", "spot"] if awkward else [])]

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Scene:
        rng = np.random.default_rng([self.stream, index])
        colours = [rng.uniform(0, 70, 3)]
        image = np.full((SIZE, SIZE, 3), colours[0])
        masks: list[Array] = []
        labels: list[int] = []
        areas: list[int] = []
        for _ in range(rng.integers(3, 7)):
            # Colour says nothing of the class.
            label, colour = int(rng.integers(1, 4)), rng.uniform(60, 255, 3)
            if self.awkward and rng.random() < 0.5:
                label = 4
            mask = _shape(self.class_names[label - 1], rng)
            hidden = [below & ~mask for below in masks]
            # Leave out a shape that would make itself or another impossible to recognise.
            if np.linalg.norm(np.array(colours) - colour, axis=1).min() < 70:
                continue
            if any(rest.sum() < 0.65 * area for rest, area in zip(hidden, areas)):
                continue
            image[mask], masks = colour, [*hidden, mask]
            colours.append(colour)
            labels.append(label)
            areas.append(mask.sum())
        for outer in [mask for mask, label in zip(masks, labels) if self.awkward and label < 3]:
            y, x = np.indices((SIZE, SIZE)) - np.argwhere(outer).mean(axis=0)[:, None, None]
            # The outer shape's mask stays whole, as a cell's does around its nucleus.
            if outer[np.hypot(y, x) <= 7].all():
                spot = np.hypot(y, x) <= 5
                image[spot] = (image[spot] + 128) % 256
                masks.append(spot)
                labels.append(5)
        noisy = np.clip(image + rng.normal(0, 8, image.shape), 0, 255).astype(np.uint8)
        return Scene(noisy, [Patch.of(mask) for mask in masks], labels)

    def image(self, index: int) -> Array:
        return self[index].image

    def annotations(self) -> dict[str, Any]:
        from .masks import encode  # Only scoring needs pycocotools.

        scenes = [self[i] for i in range(len(self))]
        return {
            "images": [{"id": i, "height": SIZE, "width": SIZE} for i in range(len(self))],
            "categories": [{"id": i, "name": name} for i, name in enumerate(self.class_names, 1)],
            "annotations": [
                {"image_id": i, "category_id": label, "segmentation": encode(mask, (SIZE, SIZE))}
                for i, scene in enumerate(scenes)
                for mask, label in zip(scene.masks, scene.labels)
            ],
        }


def _shape(name: str, rng: np.random.Generator) -> Array:
    radius = rng.uniform(11, 22)
    centre = rng.uniform(0.8 * radius, SIZE - 0.8 * radius, (2, 1, 1))
    y, x = np.indices((SIZE, SIZE)) + 0.5 - centre
    if name == "rod":
        return (abs(y) <= 1.6 * radius) & (abs(x) <= 0.3 * radius)
    if name == "disc":
        return np.hypot(y, x) <= 0.9 * radius
    # A regular polygon is where no side's outward normal reaches past that side.
    sides, reach = (4, 0.75 * radius) if name == "square" else (3, 0.6 * radius)
    angles = rng.uniform(0, 2 * np.pi) + 2 * np.pi * np.arange(sides)[:, None, None] / sides
    return (y * np.sin(angles) + x * np.cos(angles) <= reach).all(axis=0)
