"""Ops on regions of interest."""
