"""Programs that use minigrad through its public names."""
