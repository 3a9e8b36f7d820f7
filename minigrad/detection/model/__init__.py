"""Mask R-CNN: its parts, targets, losses, inference and file. It reads no image and no label."""
