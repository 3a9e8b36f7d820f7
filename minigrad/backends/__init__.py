"""Array types, the thread pool and the choice of implementation.

Nothing here is public but `backends.cuda`, which is Chainer's other name for `minigrad.cuda`.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:  # It is built on this package, so `_aliases.py` puts it here afterwards.
    from minigrad import cuda as cuda

__all__: list[str] = []
