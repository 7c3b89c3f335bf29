"""CUDA C++ from a thread function of one index, with one statement per primitive."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jax.typing import DTypeLike

from gauge.thread_functions import (
    Operand,
    Statement,
    ThreadFunction,
    Variable,
    trace_thread_function,
)

KERNEL_NAME = "run_thread"
BLOCK_THREAD_COUNT = 128

_C_TYPES = {
    "bool": "bool",
    "int32": "int",
    "int64": "long long",
    "uint32": "unsigned",
    "uint64": "unsigned long long",
    "float32": "float",
    "float64": "double",
}
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_OPERATORS |= {"shift_left": "<<"}
_OPERATORS |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_FUNCTIONS = ("sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "acos", "tanh", "floor", "abs")
_TEMPLATES = {
    **{name: f"{{0}} {operator} {{1}}" for name, operator in _OPERATORS.items()},
    **{name: f"{name}({{0}})" for name in _FUNCTIONS},
    "convert_element_type": "{0}",
    "dynamic_slice": "{0}[{1}]",
    "select_n": "{0} ? {2} : {1}",
    "neg": "-{0}",
    "atan2": "atan2({0}, {1})",
    # Unlike fmax and fmin, these propagate NaN, as XLA does.
    "max": "({0} > {1} || {0} != {0}) ? {0} : {1}",
    "min": "({0} < {1} || {0} != {0}) ? {0} : {1}",
}


class KernelSource(NamedTuple):
    """The kernel's parameters are an int32 `[thread_count]`, then the arrays in order of name."""

    text: str
    output_names: tuple[str, ...]
    """The arrays that it writes, in order of name."""


def emit_kernel(
    function: ThreadFunction, dtypes: Mapping[str, DTypeLike], min_block_count: int = 1
) -> KernelSource:
    """Trace `function` on arrays of these `dtypes`. The source holds for any lengths.

    `min_block_count` blocks must fit on one multiprocessor, which limits a thread's registers.
    """
    program = trace_thread_function(function, ["thread_index"], dtypes)
    parameters = ", ".join(f"{_C_TYPES[dtype.name]}* {name}" for name, dtype in program.arrays)
    lines = [
        f'extern "C" __global__ void __launch_bounds__({BLOCK_THREAD_COUNT}, {min_block_count})',
        f"{KERNEL_NAME}(const int* thread_count, {parameters}) {{",
        f"const int thread_index = blockIdx.x * {BLOCK_THREAD_COUNT} + threadIdx.x;",
        "if (thread_index >= *thread_count) return;",
        *map(_format_statement, program.statements),
        *(
            f"{name}[{_format_operand(offset)}] = {_format_operand(value)};"
            for name, writes in program.stores.items()
            for offset, value in writes
        ),
        "}",
    ]
    return KernelSource("\n".join(lines), tuple(program.stores))


def _format_statement(statement: Statement) -> str:
    (name, dtype), primitive, operands = statement
    is_unsigned_shift = primitive == "shift_right_logical" and dtype.kind == "u"
    if not (template := "{0} >> {1}" if is_unsigned_shift else _TEMPLATES.get(primitive)):
        raise NotImplementedError(f"no CUDA expression for {primitive} with a result of {dtype}")
    expression = template.format(*map(_format_operand, operands))
    return f"const {_C_TYPES[dtype.name]} {name} = {expression};"


def _format_operand(operand: Operand) -> str:
    if isinstance(operand, Variable):
        return operand.name
    scalar, dtype = operand.item(), operand.dtype
    if dtype.kind != "f":
        text = f"{int(scalar)}{'ULL' if dtype.kind == 'u' else 'LL'}"
    elif math.isfinite(scalar):
        text = scalar.hex()
    else:
        text = f"({np.nan_to_num(np.sign(scalar))} / 0.0)"
    return f"(({_C_TYPES[dtype.name]}){text})"
