"""Dropout and Gaussian samples."""
