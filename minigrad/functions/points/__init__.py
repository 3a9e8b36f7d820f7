"""RoI-aware pooling of point clouds."""
