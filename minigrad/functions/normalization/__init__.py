"""Batch, instance, group and layer normalization."""
