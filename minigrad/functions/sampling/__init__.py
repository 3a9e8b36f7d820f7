"""Ops that read a map between its cells. Each computes coordinates, and then applies the sparse map."""
