"""Kernels that find and correct the sums that Winograd's rounding may have made inexact.

The sums of a tile share their rounding errors. The errors are proportional to the tile's *level*: the
weighted magnitude of its products, which on ordinary data is about that of its sums. A sum is accurate if the
magnitudes of its own terms add up to a large enough share of the level. Its own magnitude is a lower bound on
that total, and this clears nearly all sums. The others are *suspects*. A suspect's terms are added one by
one. After a chance cancellation, a few of them reach the share. If all do not, the direct sum is used.
"""

import itertools
from collections.abc import Iterator, Sequence

from minigrad.backends.vector.code import Code, Value
from minigrad.backends.vector.program import Kernel
from minigrad.backends.vector.tile import apply_epilogue

# The share of the level that a suspect's terms must reach. If most sums of a vector are under it, those
# are all suspects.
ENOUGH = 2.0**-4
# A single sum is a suspect under this share, times its cell's error gain: about 1 in 500 ordinary sums.
TINY = 2.0**-12
# Terms under this share, at a position with few suspects, mean that a map's sums have few terms, as with
# sparse weights. Then many more sums lie just above TINY, and the direct method is the better choice.
SPARSE = 2.0**-8
# The bits of `marks` for each vector, and the tiles in one integer of a `support`.
MARK, GROUP = 16, 32


def suspects(code: Code, sums: Value, level: Value, tiny: Value | float) -> Value:
    """A bit for each lane that is a suspect. Where the level is 0 there is none, as all products are 0."""
    size, fair = abs(sums), level * ENOUGH
    small = code.bits(size < fair)
    is_usual = small.bit_count() <= code.bits(size > fair).bit_count()
    return is_usual.where(code.bits(size < level * tiny), small)


def sum_level(a: Value, b: Value) -> Value:
    """The level of the sum of two parts. It is close to their hypotenuse, and cannot overflow early."""
    small, large = a.at_most(b), a.at_least(b)
    return large + (small < large).where(small / large, 1) * small * 0.5


def cell(code: Code, table: Value, side: int, row: Value | int, column: Value | int) -> Value:
    """The offset of a cell of the patch that `table` starts with. It is negative off the map."""
    return code.int64(table, row) + code.int64(table, column + side)


class _Marks:
    """Rows of suspects, with `MARK` bits for each vector of `columns`."""

    def __init__(self, code: Code, start: Value, step: Value, columns: Value) -> None:
        self.code, self.start, self.step = code, start, step
        bits = (columns + (code.unit.lanes - 1)) // code.unit.lanes * MARK
        self.length = (bits + 63) // 64
        # The last int64 of a row may end in bits that no vector has written.
        self.written = (bits % 64 > 0).where((code.value(1) << bits % 64) - 1, -1)

    def bits(self, row: Value, i: Value) -> Value:
        mask = (i < self.length - 1).where(self.code.value(-1), self.written)
        return self.code.int64(self.start + row * self.step, i) & mask

    def marked(self, rows: Value) -> Iterator[tuple[Value, Value]]:
        """A loop over those of that many rows that have suspects, with their counts."""
        code, following = self.code, self.code.stack(1)

        # A loop of its own, as the compiler would prepare for the body at every row.
        def look(row: Value, _: list[Value]) -> list[Value]:
            count = code.fold(0, self.length, 1, lambda i, n: [n[0] + self.bits(row, i).bit_count()], [zero])
            return [row, *count]

        code.store(following, zero := code.value(0))
        with code.loop() as leave_if:
            row, count = code.fold(code.int64(following), rows, 1, look, [zero, zero], lambda _, n: n > 0)
            leave_if(count <= 0)
            code.store(following, row + 1)
            yield row, count

    def column(self, i: Value, bit: Value) -> Value:
        return (i * (64 // MARK) + bit // MARK) * self.code.unit.lanes + bit % MARK


@Kernel
def check_map(
    code: Code,
    count: Value,
    marks: Value,
    mark_step: Value,
    levels: Value,
    level_step: Value,
    source: Value,
    patches: Value,
    phases: Value,
    phase_count: Value,
    depth: Value,
    zeros: Value,
    weights: Value,
    depth_step: Value,
    column_step: Value,
    cells: Value,
    table: Value,
    columns: Value,
    scale: Value,
    bias: Value,
    residual: Value,
    slope: Value,
    inexact: Value,
    cell_size: Value,
    failed: Value,
    *,
    tile: int,
    taps: int,
) -> None:
    """Correct `count` tiles of a result, or set the byte in `inexact` of a position to be computed again.

    `marks` has the suspects of each position. `phases` has two addresses for each phase of the source: its
    table, in which these tiles start at `patches`, and its kernel's table. A window of zeros is written here.
    """
    (size, lanes, _), side = code.unit, tile + taps - 1
    rows = _Marks(code, marks, mark_step, columns)

    def window(patch: Value, position: Value, phase: Value) -> list[tuple[Value, Value]]:
        """For each tap, the address of its cell and the offset of its weight."""
        own = code.int64(phases, phase * 2) + patches + patch * (16 * side)
        kernel = code.int64(phases, phase * 2 + 1)
        pairs = []
        for i, j in itertools.product(range(taps), repeat=2):
            at = cell(code, own, side, position // tile + i, position % tile + j)
            tap = cell(code, kernel, taps, i, j)
            pairs.append((((at | tap) >= 0).where(source + at, zeros), (tap >= 0).where(tap, 0)))
        return pairs

    def has_values(patch: Value, position: Value) -> Value:
        def in_phase(phase: Value, found: list[Value]) -> list[Value]:
            pairs = window(patch, position, phase)

            def in_vector(c: Value, _: list[Value]) -> list[Value]:
                mask = code.first_lanes(depth - c)
                return [code.bits(_total([abs(code.load(x + c * size, mask)) for x, _ in pairs]) > 0)]

            return code.fold(0, depth, lanes, in_vector, found, until=lambda found: found > 0)

        return code.fold(0, phase_count, 1, in_phase, [code.value(0)], until=lambda found: found > 0)[0] > 0

    def write(sums: Value, place: Value, column: Value, mask: Value) -> None:
        at = place + column * size
        parts = scale, bias, (residual, [residual + at]), slope
        code.store(cells + at, apply_epilogue(code, [sums], [mask], *parts, column * size)[0], mask)

    def correct(patch: Value, position: Value, place: Value, column: Value, budget: Value) -> Value:
        """Clear a suspect or write its direct sum. Returns what is left of a budget of channels."""

        def add_phase(phase: Value, state: list[Value]) -> list[Value]:
            pairs = window(patch, position, phase)

            def add_channel(c: Value, state: list[Value]) -> list[Value]:
                kernel = weights + column * column_step + c * depth_step
                terms = [code.scalar(x + c * size) * code.scalar(kernel + tap) for x, tap in pairs]
                return _added(state, terms)

            return code.fold(0, depth, 1, add_channel, state, until=_is_over)

        level = code.scalar(levels + patch * level_step + column * size)
        start = [level * ENOUGH, code.constant(0), budget]
        missing, total, left = code.fold(0, phase_count, 1, add_phase, start, until=_is_over)
        with code.when(missing > 0):
            write(code.splat(total), place, column, code.first_lanes(code.value(1)))
        with code.when((missing > level * (ENOUGH - SPARSE)) & (left >= 0)):
            code.atomic_store(failed, 0, 1)
        return left

    def correct_each(patch: Value, position: Value, row: Value, place: Value) -> None:
        def in_int64(i: Value, state: list[Value]) -> list[Value]:
            def one(bit: Value, state: list[Value]) -> list[Value]:
                return [correct(patch, position, place, rows.column(i, bit), state[0])]

            return code.each_bit(rows.bits(row, i), one, state, until=lambda budget: budget < 0)

        # A few direct sums. Where there are more, computing the whole position costs less.
        budget = depth * phase_count * (columns // 64 + 1) + 32
        (left,) = code.fold(0, rows.length, 1, in_int64, [budget], until=lambda budget: budget < 0)
        with code.when(left < 0):
            mark_inexact(place)

    def mark_inexact(place: Value) -> None:
        code.store(inexact + place // cell_size, code.value(1).truncated(8))

    for row, marked in rows.marked(count * tile**2):
        patch, position = row // tile**2, row % tile**2
        place = cell(code, table + patch * (16 * tile), tile, position // tile, position % tile)
        are_many = marked >= columns // 4 + 4
        with code.when((place >= 0) & ~are_many):
            correct_each(patch, position, row, place)
        with code.when((place >= 0) & are_many):
            with code.when(is_read := has_values(patch, position)):
                mark_inexact(place)
            with code.when(~is_read):
                for c in code.range(0, columns, lanes):
                    write(code.zeros(), place, c, code.first_lanes(columns - c))


@Kernel
def support(
    code: Code,
    cells: Value,
    table: Value,
    count: Value,
    channels: Value,
    zeros: Value,
    target: Value,
    target_step: Value,
    *,
    side: int,
) -> None:
    """Which values of a group of `count` patches are not 0, as a row for each cell of a patch.

    A row has an integer for each channel, up to a whole panel, with a bit for each patch of the group.
    """
    size, lanes, vectors = code.unit

    def one_panel(index: Value, c: Value) -> None:
        masks = [code.first_lanes(channels - c - j * lanes) for j in range(vectors)]

        def add_patch(back: Value, bits: list[Value]) -> list[Value]:
            at = cell(code, table + (count - 1 - back) * (16 * side), side, index // side, index % side)
            start = (at >= 0).where(cells + at, zeros) + c * size
            values = [code.load(start + j * lanes * size, mask) for j, mask in enumerate(masks)]
            return [value.is_nonzero().where(b + b + 1, b + b) for value, b in zip(values, bits)]

        row = target + index * target_step + c * size
        for j, bits in enumerate(code.fold(0, count, 1, add_patch, [code.zeros().as_bits()] * vectors)):
            code.store(row + j * lanes * size, bits)

    for index in code.range(0, side**2):
        for c in code.range(0, channels, code.unit.panel):
            one_panel(index, c)


@Kernel
def mark_gradient(
    code: Code,
    sums: Value,
    kernels: Value,
    inputs: Value,
    columns: Value,
    marks: Value,
    mark_step: Value,
    levels: Value,
    level_step: Value,
    slab_step: Value,
    slabs_end: Value,
    tiny: Value,
    *,
    gains: tuple[float, ...],
) -> None:
    """Add a block of the later slabs' sums and levels to the first's, and mark its suspects.

    `tiny` is the address of the float that stands for TINY.
    """
    (size, lanes, _), taps = code.unit, len(gains)

    def one_vector(c: Value, rows: list[Value], o: Value) -> None:
        mask = code.first_lanes(columns - o)
        places = [row + o * size for row in rows]

        def add(slab: Value, totals: list[Value]) -> list[Value]:
            for place in places:
                code.prefetch(place + slab + level_step)
            level, *parts = (code.load(place + slab, mask) for place in places)
            return [sum_level(totals[0], level), *(a + b for a, b in zip(totals[1:], parts))]

        totals = code.fold(slab_step, slabs_end, slab_step, add, [code.load(place, mask) for place in places])
        with code.when(slabs_end > slab_step):
            for place, total in zip(places, totals):
                code.store(place, total)
        level, *parts = totals
        # Where most of a kernel's taps are small, its level comes from values that they do not multiply.
        low = _total([(abs(part) < level * (ENOUGH / 2)).where(code.zeros() + 1.0, 0) for part in parts])
        for tap, (a, b) in enumerate(itertools.product(gains, repeat=2)):
            share = (low > len(parts) / 2).where(code.zeros() + ENOUGH / 2, code.broadcast(tiny) * (a * b))
            marked = suspects(code, parts[tap], level, share)
            place = marks + (c * taps**2 + tap) * mark_step + o // lanes * (MARK // 8)
            code.store(place, marked.truncated(MARK))

    for c in code.range(0, inputs):
        level = levels + c * level_step
        kernel = kernels + c * (16 * taps)
        rows = [cell(code, kernel, taps, i, j) for i, j in itertools.product(range(taps), repeat=2)]
        # A tap that this phase lacks repeats the first.
        rows = [level, *(sums + (row >= 0).where(row, rows[0]) for row in rows)]
        for o in code.range(0, columns, lanes):
            one_vector(c, rows, o)


@Kernel
def check_gradient(
    code: Code,
    sums: Value,
    kernels: Value,
    inputs: Value,
    columns: Value,
    marks: Value,
    mark_step: Value,
    levels: Value,
    level_step: Value,
    x: Value,
    x_table: Value,
    x_support: Value,
    x_step: Value,
    y: Value,
    y_table: Value,
    y_support: Value,
    y_step: Value,
    groups: Value,
    budget: Value,
    failed: Value,
    *,
    tile: int,
    taps: int,
) -> None:
    """Correct a block of a weight gradient, or set `failed` if that takes more than `budget` terms.

    After a ReLU many sums have few terms or none. The two maps' supports say where those are.
    """
    size, side, left = code.unit.size, tile + taps - 1, code.stack(1)
    # For each vector in an int64 of marks, its first bit and its offset.
    vectors = {j * MARK: j * code.unit.lanes * size for j in range(64 // MARK)}
    code.store(left, (code.atomic_load(failed, 0) > 0).where(code.value(-1), budget))

    def rows(
        group: Value, i: Value | int, j: Value | int, c: Value, tap: Value, o: Value
    ) -> tuple[Value, Value]:
        """The addresses in the two supports of the cell (i, j) of a group's tiles."""
        shifted = x_support + (group * side**2 + tap // taps * side + tap % taps) * x_step + c * size
        y_row = y_support + (group * tile**2 + i * tile + j) * y_step + o * size
        return shifted + x_step * (i * side + j), y_row

    def with_terms(c: Value, tap: Value, o: Value, wanted: Value) -> Value:
        """The bits of `wanted` whose sums have a term that is not 0."""

        def add_group(group: Value, state: list[Value]) -> list[Value]:
            shared = [code.zeros().as_bits()] * len(vectors)
            for i, j in itertools.product(range(tile), repeat=2):
                a, b = rows(group, i, j, c, tap, o)
                own = code.broadcast(a).as_bits()
                shared = [s | own & code.load(b + at).as_bits() for s, at in zip(shared, vectors.values())]
            found = _total([code.bits(bits.is_nonzero()) << bit for bits, bit in zip(shared, vectors)])
            return [state[0] | found & wanted]

        start = [code.value(0)]
        return code.fold(0, groups, 1, add_group, start, until=lambda v: ~(wanted - v).is_nonzero())[0]

    def correct(c: Value, tap: Value, o: Value, place: Value) -> None:
        def add_group(group: Value, state: list[Value]) -> list[Value]:
            def add_cell(index: Value, state: list[Value]) -> list[Value]:
                i, j = index // tile, index % tile

                def add_term(bit: Value, state: list[Value]) -> list[Value]:
                    patch = group * GROUP + bit
                    a = cell(code, x_table + patch * (16 * side), side, i + tap // taps, j + tap % taps)
                    b = cell(code, y_table + patch * (16 * tile), tile, i, j)
                    term = code.scalar(x + a + c * size) * code.scalar(y + b + o * size)
                    return _added(state, [term])

                a, b = (code.scalar(row).as_bits() for row in rows(group, i, j, c, tap, o))
                return code.each_bit(a & b, add_term, state, until=_is_over)

            return code.fold(0, tile**2, 1, add_cell, state, until=_is_over)

        start = [code.scalar(levels + c * level_step + o * size) * ENOUGH, code.constant(0), code.int64(left)]
        missing, total, rest = code.fold(0, groups, 1, add_group, start, until=_is_over)
        code.store(left, rest)
        code.store(place, (missing > 0).where(total, code.scalar(place)))

    def one_int64(c: Value, tap: Value, i: Value, marked: Value, start: Value) -> None:
        def clear_empty() -> list[Value]:
            o = suspected.column(i, code.value(0))
            live = with_terms(c, tap, o, marked)
            for bit, at in vectors.items():
                code.store(start + o * size + at, code.zeros(), code.mask(marked - live >> bit))
            return [live]

        def one(bit: Value, _: list[Value]) -> list[Value]:
            o = suspected.column(i, bit)
            correct(c, tap, o, start + o * size)
            return []

        code.each_bit(code.either(marked.bit_count() > 1, clear_empty, [marked])[0], one, [])

    suspected = _Marks(code, marks, mark_step, columns)
    for row, _ in suspected.marked(inputs * taps**2):
        c, tap = row // taps**2, row % taps**2
        place = cell(code, kernels + c * (16 * taps), taps, tap // taps, tap % taps)
        with code.when((place >= 0) & (code.int64(left) >= 0)):
            for i in code.range(0, suspected.length):
                one_int64(c, tap, i, suspected.bits(row, i), sums + place)
    with code.when(code.int64(left) < 0):
        code.atomic_store(failed, 0, 1)


def _added(state: list[Value], terms: list[Value]) -> list[Value]:
    """The next state of a search: the magnitude that is still missing, the sum so far, and the budget."""
    missing, total, budget = state
    return [missing - _total([abs(term) for term in terms]), total + _total(terms), budget - 1]


def _is_over(missing: Value, _: Value, budget: Value) -> Value:
    return (missing <= 0) | (budget < 0)


def _total(values: Sequence[Value]) -> Value:
    half = len(values) // 2
    return _total(values[:half]) + _total(values[half:]) if half else values[0]
