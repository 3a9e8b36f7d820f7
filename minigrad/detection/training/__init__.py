"""Training a model on a data set, in one process or several, and its metrics."""
