"""The words of the `minigrad` command, and all that they print and write."""
