"""Watching what a piece of code records: for `forget`, and for the audit of a user's backward."""
