"""Fitting a model to a data set, in one process or several, and scoring it."""
