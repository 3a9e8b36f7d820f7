"""Matrix products and changes of layout, which every family needs."""

__all__: list[str] = []
