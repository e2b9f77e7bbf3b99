"""Collectives on arrays, outside a graph."""

import atexit
from typing import ClassVar

from shardwright import _arrays, _checks, _core
from shardwright._arrays import ArrayLike, NDArray
from shardwright._handle import Handle
from shardwright._location import located


class Communicator(Handle[_core.Communicator]):
    """One rank's handle on a process group, which `mpi`, `nccl` or `local` gives.

    Every rank calls each collective, in one order and with arrays of one type and shape. Where they
    disagree, each gets a ValueError. An `op` is "sum", "max" or "min".
    """

    _world: ClassVar["Communicator | None"] = None

    def __init__(self, handle: _core.Communicator) -> None:
        self._handle = _checks.instance(handle, _core.Communicator, "handle")

    @classmethod
    def mpi(cls) -> "Communicator":
        """Connects the processes that mpirun or srun started, until the program ends."""
        if cls._world is None:
            cls._world = cls(_core.Communicator.mpi())
            atexit.register(vars(cls._world).clear)
        return cls._world

    @staticmethod
    def nccl_id() -> bytes:
        """Makes the id for `nccl`. Call it on rank 0, and give the result to the other ranks."""
        return _core.Communicator.nccl_id()

    @classmethod
    @located
    def nccl(cls, id: bytes, rank: int, size: int, gpu: int = 0) -> "Communicator":
        """Connects processes by NCCL, through one GPU each."""
        own, count, device = (
            _checks.integer(each, "rank, size and gpu", 32) for each in (rank, size, gpu)
        )
        return cls(_core.Communicator.nccl(_checks.instance(id, bytes, "id"), own, count, device))

    @classmethod
    @located
    def local(cls, ranks: int) -> list["Communicator"]:
        """Returns a communicator for each of that many threads of this process."""
        return list(map(cls, _core.Communicator.local(_checks.integer(ranks, "ranks", 32))))

    @property
    def rank(self) -> int:
        return self._handle.rank

    @property
    def size(self) -> int:
        return self._handle.size

    @located
    def _collective(self, name: str, x: ArrayLike, root: int = 0, op: str = "sum") -> NDArray:
        array, rank = _arrays.to_core(x, "the array"), _checks.integer(root, "root", 32)
        return _arrays.to_numpy(self._handle.collective(name, array, rank, _checks.text(op, "op")))

    def all_reduce(self, x: ArrayLike, op: str = "sum") -> NDArray:
        return self._collective("all_reduce", x, op=op)

    def reduce(self, x: ArrayLike, root: int = 0, op: str = "sum") -> "NDArray | None":
        """Returns the reduction on `root`, and None on the other ranks."""
        result = self._collective("reduce", x, root, op)
        return result if self.rank == root else None

    def broadcast(self, x: ArrayLike, root: int = 0) -> NDArray:
        return self._collective("broadcast", x, root)

    def all_gather(self, x: ArrayLike) -> NDArray:
        """Stacks every rank's `x` along a new first dimension."""
        return self._collective("all_gather", x)

    def reduce_scatter(self, x: ArrayLike, op: str = "sum") -> NDArray:
        """The first dimension of `x` is `size` equal blocks, and block i is for rank i."""
        return self._collective("reduce_scatter", x, op=op)

    def all_to_all(self, x: ArrayLike) -> NDArray:
        """Block i goes to rank i, and block i of the result comes from it."""
        return self._collective("all_to_all", x)

    @located
    def send(self, x: ArrayLike, to: int) -> None:
        """Sends an array, and blocks until that rank calls `receive`."""
        self._handle.send(_arrays.to_core(x, "the array"), _checks.integer(to, "to", 32))

    @located
    def receive(self, source: int) -> NDArray:
        return _arrays.to_numpy(self._handle.receive(_checks.integer(source, "source", 32)))
