"""Settings, devices, threads, kernel launches and the choice of implementation."""

__all__: list[str] = []
