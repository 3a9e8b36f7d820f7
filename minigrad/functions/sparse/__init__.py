"""Fixed sparse linear maps and their transposes, which every op with winners or members comes down to."""

from typing import TYPE_CHECKING, Protocol

from minigrad.backends.devices import Array
from minigrad.backends.dispatch import Family
from minigrad.functions.sparse.patterns import Members, Picks


class Kernels(Protocol):
    def gather(self, x: Array, picks: Picks) -> Array: ...
    def scatter(self, y: Array, picks: Picks) -> Array: ...
    def sum_members(self, x: Array, members: Members) -> Array: ...
    def best_members(self, x: Array, members: Members) -> Array: ...


kernels: Family[Kernels] = Family(__name__)

if TYPE_CHECKING:
    from minigrad.functions.sparse import cpu, cuda, jit

    _: tuple[Kernels, ...] = cpu, jit, cuda
