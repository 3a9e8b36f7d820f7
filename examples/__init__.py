"""Programs that use minigrad through its public names."""

import minigrad  # noqa: F401  (It finds the classes that stored pickles name under `examples.mask_rcnn`.)
