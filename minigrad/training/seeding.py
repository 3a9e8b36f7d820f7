"""New random numbers for each example that a worker process reads.

A worker starts with a copy of every generator, so all would draw the same numbers. A transform can hold one
anywhere: in an attribute, a closure, a global, a partial. So they are found among all of Python's objects.
"""

import gc
import itertools
import os
import pickle
import random
import sys
import zlib
from typing import Any

import numpy as np

from minigrad.dataset import read

_KINDS = (np.random.BitGenerator, np.random.RandomState, random.Random)
# How many are seeded for each example. More would take longer than reading it.
MOST_GENERATORS = 64


def find_generators() -> list[Any]:
    """All but the two global ones, and those that `gc.freeze` hides."""
    found = [each for each in gc.get_objects() if issubclass(type(each), _KINDS)]
    # A Generator is seeded through its bit generator, and a RandomState by itself.
    inner = gc.get_referents(*(each for each in found if isinstance(each, np.random.RandomState)))
    others = {id(each) for each in (*inner, *_global_generators())}
    return [each for each in found if id(each) not in others and not isinstance(each, random.SystemRandom)]


class Seeder:
    """Reads the examples of one worker. `inherited` is what `find_generators` gave before the fork."""

    def __init__(self, dataset: Any, inherited: list[Any] | None) -> None:
        self._dataset, self._count = dataset, 0
        # The generators by id, each with a checksum of the state that it came with. That tells them apart in
        # every process alike, and keeps together those that were seeded alike on purpose.
        self._known: dict[int, tuple[Any, int]] = {}
        # Those that are seeded for each example, and for the others a checksum after their only seeding.
        self._active: list[tuple[Any, int]] = []
        self._idle: dict[int, int] = {}
        if inherited is None:
            gc.unfreeze()
        self._add(find_generators() if inherited is None else inherited)
        gc.freeze()  # Later searches see only what is new.

    def read(self, seed: int, index: int, is_watched: bool) -> tuple[Any, bool]:
        """The example, and if it `is_watched`, whether it drew from any generator."""
        self._seed(seed)
        before = self._states() if is_watched else None
        example = read(self._dataset, index)
        has_drawn = is_watched and self._states() != before
        self._count += 1
        # A transform may make its generator when it is first called. Searches thin out, as objects pile up.
        is_due = self._count.bit_count() == 1
        if (is_due or self._count < 64) and (self._add(find_generators()) | (is_due and self._activate())):
            self._seed(seed)
            return read(self._dataset, index), is_watched
        return example, has_drawn

    def _add(self, generators: list[Any]) -> bool:
        """Whether any is new."""
        new = {id(each): (each, _checksum(each)) for each in generators if id(each) not in self._known}
        self._known |= new
        if len(self._active) + len(new) <= MOST_GENERATORS:
            self._active += new.values()
        else:
            seed = int.from_bytes(os.urandom(8))
            for key, (generator, checksum) in new.items():
                _reseed(generator, seed, checksum)
                self._idle[key] = _checksum(generator)
        return bool(new)

    def _activate(self) -> bool:
        """Among too many generators, find those that the examples use. Whether there were any."""
        used = (key for key, checksum in self._idle.items() if _checksum(self._known[key][0]) != checksum)
        keys = list(itertools.islice(used, MOST_GENERATORS - len(self._active)))
        for key in keys:
            del self._idle[key]
            self._active.append(self._known[key])
        return bool(keys)

    def _seed(self, seed: int) -> None:
        np.random.seed(divmod(seed, 1 << 32))
        random.seed(f"{seed}")  # As text, or it would draw the numbers that NumPy does.
        if torch := sys.modules.get("torch"):  # For torchvision's transforms. It reads 32 bits of a seed.
            torch.default_generator.manual_seed(zlib.crc32(b"%d" % seed))
        for generator, checksum in self._active:
            _reseed(generator, seed, checksum)

    def _states(self) -> list[int]:
        return list(map(_checksum, (*_global_generators(), *(generator for generator, _ in self._active))))


def _global_generators() -> list[Any]:
    return [function.__self__ for function in list[Any]((np.random.rand, random.random))]


def _checksum(generator: Any) -> int:
    if isinstance(generator, random.Random):
        state: Any = random.Random.getstate(generator)
    elif isinstance(generator, np.random.RandomState):
        state = generator.get_state(legacy=False)
    else:
        state = generator.state
    return zlib.crc32(pickle.dumps(state))


def _reseed(generator: Any, seed: int, checksum: int) -> None:
    words = [*divmod(seed, 1 << 32), checksum]
    if isinstance(generator, random.Random):
        generator.seed(f"{words}")
    elif isinstance(generator, np.random.RandomState):
        try:
            generator.seed(words)
        except TypeError:  # It takes a seed only for MT19937.
            kind = getattr(np.random, generator.get_state(legacy=False)["bit_generator"])
            generator.set_state(kind(words).state)
    else:
        # Unlike `state`, this also replaces the seed sequence, from which `spawn` makes generators.
        generator.__setstate__(type(generator)(words).__getstate__())
