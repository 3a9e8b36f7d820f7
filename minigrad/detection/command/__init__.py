"""The subcommands of `minigrad`, and what they print and write."""
