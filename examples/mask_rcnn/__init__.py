"""Mask R-CNN: backbone, feature pyramid, proposals, box head and mask head, with training and scoring."""
