"""New random numbers for each example that a worker process reads.

A worker starts with a copy of every generator, so all would draw the same numbers. A transform can hold one
anywhere: in an attribute, a closure, a global, a partial. So they are found among all of Python's objects.
The garbage collector does not list torch's generators, so those are found when a torch function gets one.
"""

import contextlib
import functools
import gc
import itertools
import os
import pickle
import random
import sys
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from minigrad.dataset import read_example

_TYPES = (np.random.BitGenerator, np.random.RandomState, np.random.SeedSequence, random.Random)
_GLOBAL = [function.__self__ for function in list[Any]((np.random.rand, random.random))]
# How many are seeded for each example. More would take longer than reading it.
MAX_GENERATORS = 64
# Between examples, a torch generator's seed has this in its high 32 bits, and its checksum in the low 32.
_TORCH_TAG = 0x6D696E69


def find_generators() -> list[Any]:
    """All generators and seed sequences, except the global ones and those that `gc.freeze` hides."""
    found = [each for each in gc.get_objects() if issubclass(type(each), _TYPES)]
    # A Generator is seeded through its bit generator, and a RandomState by itself.
    inner = gc.get_referents(*(each for each in found if isinstance(each, np.random.RandomState)))
    others = {id(each) for each in (*inner, *_GLOBAL)}
    return [each for each in found if id(each) not in others and not isinstance(each, random.SystemRandom)]


class SeededReader:
    """Reads the examples of one worker. `inherited` is what `find_generators` gave before the fork."""

    def __init__(self, dataset: Any, inherited: list[Any] | None) -> None:
        self._dataset, self._count, self._attempts = dataset, 0, 8
        # The generators by id, each with a checksum of its first state. The checksum identifies it in every
        # process, and generators that were given equal seeds on purpose still draw equal numbers.
        self._known: dict[int, tuple[Any, int]] = {}
        # Those that are seeded for each example, and for the others a checksum after their only seeding.
        self._active: list[tuple[Any, int]] = []
        self._idle: dict[int, int] = {}
        if inherited is None:
            gc.unfreeze()
        self._add(find_generators() if inherited is None else inherited)
        gc.freeze()  # Later searches see only what is new.

    def read(self, seed: int, index: int, detect_draws: bool) -> tuple[Any, bool]:
        """The example, and with `detect_draws`, whether it drew from any generator."""
        result = self._read_seeded(seed, index, detect_draws)
        self._count += 1
        # A transform may make its generator when it is first called. Later searches are rare: they cost more.
        is_due = self._count.bit_count() == 1
        if (is_due or self._count < 64) and (self._add(find_generators()) | (is_due and self._activate())):
            return self._read_seeded(seed, index, False)[0], detect_draws
        return result

    def _read_seeded(self, seed: int, index: int, detect_draws: bool) -> tuple[Any, bool]:
        """As `read`. It reads again if the example imported torch, or used a new torch generator."""
        for _ in range(self._attempts):
            np.random.seed(divmod(seed, 1 << 32))
            random.seed(f"{seed}")  # As text, or it would draw the numbers that NumPy does.
            for generator, checksum in self._active:
                _reseed(generator, seed, checksum)
            torch = sys.modules.get("torch")
            were_tagged: list[bool] = []
            with _seeding_torch(torch, seed, were_tagged) if torch else contextlib.nullcontext():
                before = detect_draws and self._checksums(torch)
                example = read_example(self._dataset, index)
                has_drawn = detect_draws and (any(were_tagged) or self._checksums(torch) != before)
            if all(were_tagged) and torch is sys.modules.get("torch"):
                break
        else:
            self._attempts = 1  # The transform seeds its generator itself, so reading again changes nothing.
        return example, has_drawn

    def _add(self, generators: list[Any]) -> bool:
        """Register the generators that are not known yet, and return whether there were any."""
        ours = {id(each) for each in gc.get_referents(*(generator for generator, _ in self._active))}
        new = [each for each in generators if id(each) not in self._known and id(each) not in ours]
        self._known |= {id(each): (each, _checksum(each)) for each in new}
        sequences = [each for each in new if isinstance(each, np.random.SeedSequence)]
        others = [each for each in new if not isinstance(each, np.random.SeedSequence)]
        # A bit generator's own seed sequence is seldom used, so it starts idle.
        owned, seed = set(map(id, gc.get_referents(*others))), int.from_bytes(os.urandom(8))
        idle = [each for each in sequences if id(each) in owned]
        for group in others, [each for each in sequences if id(each) not in owned]:
            if len(self._active) + len(group) <= MAX_GENERATORS:
                self._active += [self._known[id(each)] for each in group]
            else:
                idle += group
        for each in idle:
            _reseed(each, seed, self._known[id(each)][1])
            self._idle[id(each)] = _checksum(each)
        return bool(new)

    def _activate(self) -> bool:
        """Activate the idle generators that examples have used, and return whether there were any."""
        used = (key for key, checksum in self._idle.items() if _checksum(self._known[key][0]) != checksum)
        keys = list(itertools.islice(used, MAX_GENERATORS - len(self._active)))
        for key in keys:
            del self._idle[key]
            self._active.append(self._known[key])
        return bool(keys)

    def _checksums(self, torch: Any) -> list[int]:
        active = [generator for generator, _ in self._active]
        return list(map(_checksum, [*_GLOBAL, *active, *([torch.default_generator] if torch else [])]))


@contextlib.contextmanager
def _seeding_torch(torch: Any, seed: int, were_tagged: list[bool]) -> Iterator[None]:
    """Seed torch's generators for one example, and append to `were_tagged` whether each had the tag.

    One without the tag is left as it is, because the example may have seeded it. All are tagged at the end.
    """
    used: dict[int, tuple[Any, int]] = {}

    def on_use(generator: Any) -> None:
        if id(generator) not in used and generator is not torch.default_generator:
            tag, checksum = divmod(generator.initial_seed(), 1 << 32)
            were_tagged.append(tag == _TORCH_TAG)
            used[id(generator)] = generator, checksum if tag == _TORCH_TAG else _checksum(generator)
            if tag == _TORCH_TAG:
                generator.manual_seed((zlib.crc32(b"%d" % (seed >> 32), checksum) + seed) % 2**32)

    torch.default_generator.manual_seed(zlib.crc32(b"%d" % seed))  # It reads 32 bits of a seed.
    try:
        with _generator_mode(torch)(on_use):
            yield
    finally:
        for generator, checksum in used.values():
            generator.manual_seed(_TORCH_TAG << 32 | checksum)


@functools.cache
def _generator_mode(torch: Any) -> Any:
    class GeneratorMode(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        """Calls `on_use` with each generator that is passed to a torch function."""

        def __init__(self, on_use: Any) -> None:
            self.on_use = on_use

        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            for value in (*args, *kwargs.values()) if kwargs else args:
                if issubclass(type(value), torch.Generator):
                    self.on_use(value)
            return function(*args, **kwargs or {})

    return GeneratorMode


def _checksum(generator: Any) -> int:
    if isinstance(generator, random.Random):
        state: Any = random.Random.getstate(generator)
    elif isinstance(generator, np.random.RandomState):
        state = generator.get_state(legacy=False)
    else:
        state = generator.state if hasattr(generator, "state") else generator.get_state().tolist()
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
    elif isinstance(generator, np.random.SeedSequence):
        # Only its children change. With the same pool, `default_rng(sequence)` draws the same numbers.
        pool = generator.pool
        np.random.SeedSequence.__init__(generator, generator.entropy, spawn_key=words, pool_size=len(pool))
        generator.pool[:] = pool
    else:
        # Unlike `state`, this also replaces the seed sequence, from which `spawn` makes generators.
        generator.__setstate__(type(generator)(words).__getstate__())
