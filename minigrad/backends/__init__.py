"""Array types, the thread pool and the choice of implementation. Nothing here is public."""

__all__: list[str] = []
