"""The LLVM instructions of JAX's primitives, on scalars or on vectors of lanes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# By primitive: the opcodes for floats, for signed integers, and for unsigned ones or booleans.
_BINARY_OPCODES = {
    "add": ("fadd contract", "add", "add"),
    "sub": ("fsub contract", "sub", "sub"),
    "mul": ("fmul contract", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "rem": ("frem", "srem", "urem"),
    "shift_left": ("shl",) * 3,
    "shift_right_logical": ("lshr",) * 3,
    "shift_right_arithmetic": ("ashr",) * 3,
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
    **{name: (name,) * 3 for name in ("and", "or", "xor")},
    **{
        name: (f"fcmp o{name}", f"icmp s{name}", f"icmp u{name}")
        for name in ("lt", "le", "gt", "ge")
    },
}
_INTRINSICS = {
    "sqrt": ("sqrt", None, None),
    "floor": ("floor", None, None),
    "abs": ("fabs", None, None),
    # These propagate NaN, as XLA does.
    "max": ("maximum", "smax", "umax"),
    "min": ("minimum", "smin", "umin"),
}
_KIND_INDICES = {"f": 0, "i": 1, "u": 2, "b": 2}


class Value(NamedTuple):
    """An operand of an instruction. A `length` of 0 denotes a scalar."""

    text: str
    dtype: np.dtype
    length: int = 0

    def __str__(self) -> str:
        return f"{format_type(self.dtype, self.length)} {self.text}"


def format_type(dtype: np.dtype, length: int = 0) -> str:
    """The LLVM type of a vector of `length` elements, or of a scalar."""
    if dtype.kind == "f":
        name = {4: "float", 8: "double"}[dtype.itemsize]
    else:
        name = f"i{_count_bits(dtype)}"
    return f"<{length} x {name}>" if length else name


def create_constant(scalar: np.generic, length: int = 0) -> Value:
    """`scalar` in each of `length` lanes."""
    dtype = scalar.dtype
    text = f"0x{np.float64(scalar).view(np.uint64):016X}" if dtype.kind == "f" else int(scalar)
    return Value(f"splat ({format_type(dtype)} {text})" if length else str(text), dtype, length)


def format_instruction(primitive: str, operands: Sequence[Value], dtype: np.dtype) -> str:
    """The instruction that applies `primitive` to `operands`, with a result of `dtype`."""
    first, result_type = operands[0], format_type(dtype, operands[0].length)
    kind_index = _KIND_INDICES[first.dtype.kind]
    match primitive, operands:
        case _, [_, second] if primitive in _BINARY_OPCODES:
            return f"{_BINARY_OPCODES[primitive][kind_index]} {first}, {second.text}"
        case _ if primitive in _INTRINSICS and (name := _INTRINSICS[primitive][kind_index]):
            return f"call {result_type} @llvm.{name}({', '.join(map(str, operands))})"
        case "neg", _ if dtype.kind == "f":
            return f"fneg {first}"
        case "select_n", [condition, if_false, if_true]:
            return f"select {condition}, {if_true}, {if_false}"
        case "bitcast_convert_type", _:
            return f"bitcast {first} to {result_type}"
        case "convert_element_type", _ if dtype.kind != "b":
            return f"{_select_conversion(first.dtype, dtype)} {first} to {result_type}"
    raise NotImplementedError(f"no LLVM instruction for {primitive} with a result of {dtype}")


def _select_conversion(source: np.dtype, destination: np.dtype) -> str:
    growth = _count_bits(destination) - _count_bits(source)
    match source.kind, destination.kind:
        case "f", "f":
            return "fpext" if growth > 0 else "fptrunc"
        case "f", kind:
            return "fptosi" if kind == "i" else "fptoui"
        case kind, "f":
            return "sitofp" if kind == "i" else "uitofp"
    if growth > 0:
        return "sext" if source.kind == "i" else "zext"
    return "trunc" if growth else "bitcast"


def _count_bits(dtype: np.dtype) -> int:
    return 1 if dtype.kind == "b" else 8 * dtype.itemsize
