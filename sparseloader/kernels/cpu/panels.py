"""The inner loops of the products, written in LLVM's vectors so that a panel stays in registers.

A panel is 1 to `MAX_LINES` cache lines of one dense row. Each loop takes a sparse row's entries
from `entry` on, stops at `end` or at the first column not below `right`, and returns where it
stopped. Row `j` of `table` starts at ``j * stride``.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .intrinsics import LINE, stack_room

MAX_LINES = 8

_I32, _I64 = ir.IntType(32), ir.IntType(64)


@intrinsic
def collect(
    typing: Any, panel: Any, lines: Any, table: Any, stride: Any,
    indices: Any, values: Any, entry: Any, end: Any, right: Any,
) -> Any:  # fmt: skip
    """``panel += values[e] * table[indices[e]]`` for each entry `e`."""

    def step(builder: Any, held: Any, factor: Any, row: Any) -> Any:
        return _multiply_add(builder, factor, builder.load(row, align=1), held)

    return _signature(panel, table, indices, values), _emitter(step, keep=True)


@intrinsic
def spread(
    typing: Any, panel: Any, lines: Any, table: Any, stride: Any,
    indices: Any, values: Any, entry: Any, end: Any, right: Any,
) -> Any:  # fmt: skip
    """``table[indices[e]] += values[e] * panel`` for each entry `e`."""

    def step(builder: Any, held: Any, factor: Any, row: Any) -> Any:
        total = _multiply_add(builder, factor, held, builder.load(row, align=1))
        builder.store(total, row, align=1)
        return held

    return _signature(panel, table, indices, values), _emitter(step, keep=False)


def _signature(panel: Any, table: Any, indices: Any, values: Any) -> Any:
    word = types.int64
    return word(panel, word, table, word, indices, values, word, word, word)


def _emitter(step: Callable[..., Any], keep: bool) -> Callable[..., Any]:
    """One loop for each panel width. `step` handles one line, and `keep` stores the panel."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        panel, lines, table, stride, indices, values, entry, end, right = args
        real = signature.args[0].dtype
        vector = ir.VectorType(context.get_value_type(real), 8 * LINE // real.bitwidth)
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
                builder.store(builder.load(line(panel, k), align=1), held[k])
            builder.branch(test)

            builder.position_at_end(test)
            current = builder.load(at)
            builder.cbranch(builder.icmp_signed("<", current, end), look, leave)
            builder.position_at_end(look)
            column = builder.zext(builder.load(builder.gep(indices, [current])), _I64)
            builder.cbranch(builder.icmp_signed("<", column, right), body, leave)

            builder.position_at_end(body)
            factor = _broadcast(builder, builder.load(builder.gep(values, [current])), vector)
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
