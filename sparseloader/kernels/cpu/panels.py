"""The inner loops of the products, written in LLVM's vectors so that a panel stays in registers.

A panel is 1 to `MAX_LINES` cache lines of one dense row. Each loop takes a sparse row's entries
from `entry` on, stops at `end` or at the first column not below `right`, and returns where it
stopped. Row `j` of `table` starts at ``j * stride``.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .intrinsics import LINE, Pointer, advance, item_size, prefetch, stack_room
from .numbers import inlined

MAX_LINES = 8

_I32, _I64 = ir.IntType(32), ir.IntType(64)


@inlined
def prefetch_entries(indices: Pointer, values: Pointer, entry: int) -> None:
    for k in range(2):
        prefetch(advance(indices, entry + k * LINE // item_size(indices)))
    for k in range(4):
        prefetch(advance(values, entry + k * LINE // item_size(values)))


@inlined
def first_from(indices: Pointer, entry: int, end: int, column: int) -> int:
    """The first of a row's entries whose column is at least `column`, found with no branch."""
    count = end - entry
    while count > 1:
        half = count >> 1
        entry += half * (indices[entry + half - 1] < column)
        count -= half
    return entry + (count > 0 and indices[entry] < column)


@intrinsic
def collect(
    typing: Any, panel: Any, lines: Any, table: Any, stride: Any,
    indices: Any, values: Any, entry: Any, end: Any, right: Any,
) -> Any:  # fmt: skip
    """``panel += values[e] * table[indices[e]]`` for each entry `e`."""
    return _signature(panel, table, indices, values), _emitter(_add_row, keep=True)


@intrinsic
def total(
    typing: Any, panel: Any, lines: Any, table: Any, stride: Any,
    indices: Any, values: Any, entry: Any, end: Any, right: Any,
) -> Any:  # fmt: skip
    """`collect`, starting from zero, over pairs: entry `e` is ``values[2 * e]``, and the index
    that lies as many bytes into `indices`."""
    return _signature(panel, table, indices, values), _emitter(_add_row, keep=True, paired=True)


def _add_row(builder: Any, held: Any, factor: Any, row: Any) -> Any:
    return _multiply_add(builder, factor, builder.load(row, align=1), held)


@intrinsic
def spread(
    typing: Any, panel: Any, lines: Any, table: Any, stride: Any,
    indices: Any, values: Any, entry: Any, end: Any, right: Any,
) -> Any:  # fmt: skip
    """``table[indices[e]] += values[e] * panel`` for each entry `e`."""

    def step(builder: Any, held: Any, factor: Any, row: Any) -> Any:
        added = _multiply_add(builder, factor, held, builder.load(row, align=1))
        builder.store(added, row, align=1)
        return held

    return _signature(panel, table, indices, values), _emitter(step, keep=False)


@intrinsic
def transpose(
    typing: Any, source: Any, source_stride: Any, n_read: Any,
    target: Any, target_stride: Any, n_written: Any,
) -> Any:  # fmt: skip
    """Transpose a square whose side is a cache line, in registers. Only `n_read` rows of it are
    read, the last of which stands for the others, and only `n_written` rows are written."""
    side, word = 8 * LINE // source.dtype.bitwidth, types.int64

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        vector = ir.VectorType(context.get_value_type(source.dtype), side)

        def rows(start: Any, stride: Any, count: Any) -> Iterator[Any]:
            for k in range(side):
                yield builder.bitcast(start, vector.as_pointer())
                goes_on = builder.icmp_signed("<", _I64(k + 1), count)
                start = builder.gep(start, [builder.select(goes_on, stride, _I64(0))])

        held = [builder.load(row, align=1) for row in rows(*args[:3])]
        for size in (1 << bit for bit in range(side.bit_length() - 1)):
            # Swap the two blocks of this size that lie off the diagonal of each twice as large.
            upper = [side + k - size if k & size else k for k in range(side)]
            picks = [ir.VectorType(_I32, side)([k + shift for k in upper]) for shift in (0, size)]
            held = [
                builder.shuffle_vector(held[k & ~size], held[k | size], picks[bool(k & size)])
                for k in range(side)
            ]
        # Backwards, so that the last row that counts is written after those that share its place.
        for line, row in reversed(list(zip(held, rows(*args[3:]), strict=True))):
            builder.store(line, row, align=1)

    return types.void(source, word, word, target, word, word), emit


def _signature(panel: Any, table: Any, indices: Any, values: Any) -> Any:
    word = types.int64
    return word(panel, word, table, word, indices, values, word, word, word)


def _emitter(step: Callable[..., Any], keep: bool, paired: bool = False) -> Callable[..., Any]:
    """One loop for each panel width. `step` handles one line, and `keep` stores the panel."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        panel, lines, table, stride, indices, values, entry, end, right = args
        real = signature.args[0].dtype
        vector = ir.VectorType(context.get_value_type(real), 8 * LINE // real.bitwidth)
        value_step = 1 + paired
        index_step = 2 * real.bitwidth // signature.args[4].dtype.bitwidth if paired else 1
        at = stack_room(builder, _I64)
        builder.store(entry, at)
        held = [stack_room(builder, vector) for _ in range(MAX_LINES)]

        def line(start: Any, number: int) -> Any:
            return builder.gep(builder.bitcast(start, vector.as_pointer()), [_I64(number)])

        done = builder.append_basic_block("done")
        switch = builder.switch(lines, done)
        for width in range(1, MAX_LINES + 1):
            enter, test, look, body, leave = (builder.append_basic_block() for _ in range(5))
            switch.add_case(_I64(width), enter)
            builder.position_at_end(enter)
            for k in range(width):
                start = vector(None) if paired else builder.load(line(panel, k), align=1)
                builder.store(start, held[k])
            builder.branch(test)

            builder.position_at_end(test)
            current = builder.load(at)
            builder.cbranch(builder.icmp_signed("<", current, end), look, leave)
            builder.position_at_end(look)
            index = builder.gep(indices, [builder.mul(current, _I64(index_step))])
            column = builder.zext(builder.load(index), _I64)
            builder.cbranch(builder.icmp_signed("<", column, right), body, leave)

            builder.position_at_end(body)
            value = builder.gep(values, [builder.mul(current, _I64(value_step))])
            factor = _broadcast(builder, builder.load(value), vector)
            row = builder.gep(table, [builder.mul(column, stride)])
            for k in range(width):
                builder.store(step(builder, builder.load(held[k]), factor, line(row, k)), held[k])
            builder.store(builder.add(current, _I64(1)), at)
            builder.branch(test)

            builder.position_at_end(leave)
            for k in range(width if keep else 0):
                builder.store(builder.load(held[k]), line(panel, k), align=1)
            builder.branch(done)
        builder.position_at_end(done)
        return builder.load(at)

    return emit


def _broadcast(builder: Any, value: Any, vector: Any) -> Any:
    first = builder.insert_element(vector(None), value, _I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_I32, vector.count)(None))


def _multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return builder.fadd(builder.fmul(a, b, flags=("contract",)), c, flags=("contract",))
