"""The processes of one run: those that `mpiexec` started, or this one alone."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, TypeVar

from .errors import UserError

T = TypeVar("T")

# What the launchers of MPICH, Open MPI and Slurm set.
_LAUNCHED = ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK")


class Ranks:
    """With no communicator this is a single process, which needs no MPI."""

    def __init__(self, comm: Any = None) -> None:
        self.comm = comm
        self.rank, self.size = (0, 1) if comm is None else (comm.rank, comm.size)

    @classmethod
    def launched(cls) -> "Ranks":
        if not any(name in os.environ for name in _LAUNCHED):
            return cls()
        try:
            from minigrad import distributed

            return cls(distributed.create_communicator())
        except (ImportError, RuntimeError) as error:
            raise UserError(str(error)) from None

    def share(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        return [value] if self.comm is None else self.comm.mpi_comm.allgather(value)

    def from_first(self, value: T) -> T:
        return value if self.comm is None else self.comm.bcast_obj(value)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """A UserError on any rank is raised on all, so none waits for it. The block must not communicate."""
        message = None
        try:
            yield
        except UserError as error:
            message = f"on rank {self.rank}: {error}" if self.rank else str(error)
        if first := next(filter(None, self.share(message)), None):
            raise UserError(first)

    def averaging(self, optimizer: Any) -> Any:
        if self.comm is None:
            return optimizer
        from minigrad import distributed

        return distributed.create_multi_node_optimizer(optimizer, self.comm)


ALONE = Ranks()
