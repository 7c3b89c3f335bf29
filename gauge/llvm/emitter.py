"""LLVM IR from a thread function, with one thread in each lane of a vector.

The function takes a block index and a thread index. Blocks run in order. The threads of a block
must not read what another of them writes. Addresses are computed as scalars, lane by lane, and the
rest as vectors. Consecutive elements that a thread reads or writes are moved together, and
transposed in registers.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from jax.typing import DTypeLike

from gauge.llvm.elementary import EXPANSIONS
from gauge.llvm.instructions import Value, create_constant, format_instruction, format_type
from gauge.thread_functions import (
    Operand,
    ThreadFunction,
    ThreadProgram,
    Variable,
    trace_thread_function,
)

KERNEL_NAME = "run_blocks"
# A shuffle is cheapest within segments of this size.
_SEGMENT_BYTES = 16
_INDEX_DTYPE = np.dtype(np.int32)


class KernelSource(NamedTuple):
    """The parameters are an int32 `[block_count, thread_count]`, then the arrays in order of name.

    Both counts must be positive.
    """

    text: str
    output_names: tuple[str, ...]
    """The arrays that it writes, in order of name."""


def emit_kernel(
    function: ThreadFunction, dtypes: Mapping[str, DTypeLike], lane_count: int
) -> KernelSource:
    """Trace `function` on arrays of these `dtypes`. The source holds for any lengths."""
    program = trace_thread_function(function, ("block_index", "thread_index"), dtypes, EXPANSIONS)
    parameters = "".join(f", ptr noalias %{array.name}" for array in program.arrays)
    body = "\n".join(_BodyEmitter(program, lane_count).emit_body())
    text = f"""
define void @{KERNEL_NAME}(ptr %counts{parameters}) noinline "min-legal-vector-width"="512" {{
entry:
%block_count = load i32, ptr %counts
%thread_count_address = getelementptr i32, ptr %counts, i64 1
%thread_count = load i32, ptr %thread_count_address
%last_thread = sub i32 %thread_count, 1
br label %loop
loop:
%block_index = phi i32 [0, %entry], [%next_block, %loop]
%first_thread = phi i32 [0, %entry], [%next_thread, %loop]
{body}
%stop_thread = add i32 %first_thread, {lane_count}
%is_block_complete = icmp sge i32 %stop_thread, %thread_count
%next_thread = select i1 %is_block_complete, i32 0, i32 %stop_thread
%block_increment = zext i1 %is_block_complete to i32
%next_block = add i32 %block_index, %block_increment
%is_complete = icmp sge i32 %next_block, %block_count
br i1 %is_complete, label %exit, label %loop
exit:
ret void
}}"""
    return KernelSource(text, tuple(program.stores))


class _BodyEmitter:
    """Equal instructions are emitted once. LLVM deletes those whose result is unused."""

    def __init__(self, program: ThreadProgram, lane_count: int) -> None:
        self._program, self._lane_count = program, lane_count
        self._lines: list[str] = []
        self._results: dict[str, str] = {}
        self._definitions = {each.result.name: each for each in program.statements}
        self._values: dict[tuple[str, int | None], Value] = {}
        self._loaded_offsets: dict[tuple[Operand, Operand], set[int]] = defaultdict(set)
        for each in program.statements:
            if each.primitive == "dynamic_slice":
                base, offset = self._split_index(each.operands[1])
                self._loaded_offsets[each.operands[0], base].add(offset)

    def emit_body(self) -> list[str]:
        """The instructions for the threads from `%first_thread`."""
        for lane in range(self._lane_count):
            # Surplus lanes repeat the last thread, and write the same values again.
            index = self._emit_instruction(f"add i32 %first_thread, {lane}", _INDEX_DTYPE)
            self._values["thread_index", lane] = self._emit_instruction(
                f"call i32 @llvm.smin({index}, i32 %last_thread)", _INDEX_DTYPE
            )
            self._values["block_index", lane] = Value("%block_index", _INDEX_DTYPE)
        # A load is emitted at its first use, which keeps it out of the registers until then.
        for statement in self._program.statements:
            if statement.result.dtype.kind == "f" and statement.primitive != "dynamic_slice":
                self._emit_value(statement.result)
        stores = [
            line
            for name, writes in self._program.stores.items()
            for line in self._format_stores(name, writes)
        ]
        return self._lines + stores

    def _emit_value(self, operand: Operand, lane: int | None = None) -> Value:
        """`operand` in all lanes, or as the scalar of one `lane`."""
        length = self._lane_count if lane is None else 0
        if not isinstance(operand, Variable):
            return create_constant(operand, length)
        if (operand.name, lane) in self._values:
            return self._values[operand.name, lane]
        statement = self._definitions.get(operand.name)
        if statement is None:
            value = self._combine_lanes(operand)
        elif statement.primitive == "dynamic_slice":
            value = self._emit_load(operand, lane)
        elif (
            lane is None and operand.dtype == _INDEX_DTYPE and statement.primitive in ("div", "rem")
        ):
            value = self._combine_lanes(operand)
        else:
            operands = [self._emit_value(each, lane) for each in statement.operands]
            instruction = format_instruction(statement.primitive, operands, operand.dtype)
            value = self._emit_instruction(instruction, operand.dtype, length)
        self._values[operand.name, lane] = value
        return value

    def _emit_instruction(self, instruction: str, dtype: np.dtype, length: int = 0) -> Value:
        if instruction not in self._results:
            self._results[instruction] = name = f"%.{len(self._results)}"
            self._lines.append(f"{name} = {instruction}")
        return Value(self._results[instruction], dtype, length)

    def _combine_lanes(self, variable: Variable) -> Value:
        vector = Value("poison", variable.dtype, self._lane_count)
        for lane in range(self._lane_count):
            instruction = f"insertelement {vector}, {self._emit_value(variable, lane)}, i32 {lane}"
            vector = self._emit_instruction(instruction, vector.dtype, vector.length)
        return vector

    def _split_index(self, index: Operand) -> tuple[Operand, int]:
        """`index` as a base plus a constant offset."""
        statement = self._definitions.get(index.name) if isinstance(index, Variable) else None
        if statement and statement.primitive == "add":
            base, offset = statement.operands
            if not isinstance(offset, Variable):
                return base, int(offset)
        return index, 0

    def _get_segment_length(self, offsets: set[int], dtype: np.dtype) -> int:
        """The number of elements that move together, if these `offsets` of one base are used."""
        if offsets != set(range(len(offsets))):
            return 1
        return math.gcd(len(offsets), _SEGMENT_BYTES // dtype.itemsize, self._lane_count)

    def _emit_address(self, array: Variable, base: Operand, offset: int, lane: int) -> str:
        address = f"%{array.name}"
        for index in (self._emit_value(base, lane), f"i64 {offset}"):
            instruction = f"getelementptr {format_type(array.dtype)}, ptr {address}, {index}"
            address = self._emit_instruction(instruction, array.dtype).text
        return f"ptr {address}, align {array.dtype.itemsize}"

    def _emit_load(self, variable: Variable, lane: int | None) -> Value:
        array, index = self._definitions[variable.name].operands
        assert isinstance(array, Variable)
        (base, offset), dtype = self._split_index(index), variable.dtype
        if lane is not None:
            address = self._emit_address(array, base, offset, lane)
            return self._emit_instruction(f"load {format_type(dtype)}, {address}", dtype)
        length = self._get_segment_length(self._loaded_offsets[array, base], dtype)
        if length == 1:
            return self._combine_lanes(variable)
        addresses = [
            self._emit_address(array, base, offset - offset % length, each)
            for each in range(self._lane_count)
        ]
        segments = [
            self._emit_instruction(f"load {format_type(dtype, length)}, {each}", dtype, length)
            for each in addresses
        ]
        rows = [self._concatenate_vectors(segments[row::length]) for row in range(length)]
        return self._transpose_segments(rows)[offset % length]

    def _format_stores(self, name: str, writes: list[tuple[Operand, Operand]]) -> Iterable[str]:
        values_by_base: dict[Operand, dict[int, Value]] = defaultdict(dict)
        for index, operand in writes:
            base, offset = self._split_index(index)
            values_by_base[base][offset] = self._emit_value(operand)
        array = Variable(name, writes[0][1].dtype)
        for base, values in values_by_base.items():
            length = self._get_segment_length(set(values), array.dtype)
            for offset in sorted(values)[::length]:
                rows = self._transpose_segments([values[offset + k] for k in range(length)])
                for lane in range(self._lane_count):
                    row, start = rows[lane % length], lane - lane % length
                    segment = self._shuffle_vectors(row, row, range(start, start + length))
                    yield f"store {segment}, {self._emit_address(array, base, offset, lane)}"

    def _shuffle_vectors(self, left: Value, right: Value, indices: Iterable[int]) -> Value:
        mask = [f"i32 {index}" for index in indices]
        instruction = f"shufflevector {left}, {right}, <{len(mask)} x i32> <{', '.join(mask)}>"
        return self._emit_instruction(instruction, left.dtype, len(mask))

    def _concatenate_vectors(self, vectors: list[Value]) -> Value:
        while len(vectors) > 1:
            vectors = [
                self._shuffle_vectors(left, right, range(2 * left.length))
                for left, right in zip(vectors[::2], vectors[1::2], strict=True)
            ]
        return vectors[0]

    def _transpose_segments(self, rows: list[Value]) -> list[Value]:
        """Transpose each square of `len(rows)` consecutive lanes, by rounds of interleaving."""
        length, half = len(rows), len(rows) // 2
        masks = [
            [
                lane - lane % length + first + lane % length // 2 + lane % 2 * self._lane_count
                for lane in range(self._lane_count)
            ]
            for first in (0, half)
        ]
        for _ in range(length.bit_length() - 1):
            rows = [
                self._shuffle_vectors(left, right, mask)
                for left, right in zip(rows[:half], rows[half:], strict=True)
                for mask in masks
            ]
        return rows
