"""Ops that read a map between its cells. Each is some geometry, and then the sparse map."""
