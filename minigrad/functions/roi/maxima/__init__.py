"""The largest cell or sample of each bin of a box."""
