"""A Mask R-CNN that finds and measures objects in images."""
