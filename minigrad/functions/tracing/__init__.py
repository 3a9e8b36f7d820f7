"""Tracing of the recorded ops, for `forget` and for the check of a user's backward."""
