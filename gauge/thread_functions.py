"""Functions on scalars that describe one thread of a kernel, and their tracing to statements.

A thread function takes its int32 indices and some one-dimensional arrays. It reads them with
`load_element`, computes on scalars, and returns its writes as `Store`s.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Literal
from jax.typing import ArrayLike, DTypeLike


class Store(NamedTuple):
    """The write `array[offset] = value`. A thread's writes follow all of its reads."""

    offset: Array
    value: Array


type ThreadFunction = Callable[..., Mapping[str, Sequence[Store]]]
"""From `(*indices, **arrays)` to the writes to each array, by the array's name."""


class Variable(NamedTuple):
    """An index, an array or the result of a statement."""

    name: str
    dtype: np.dtype


type Operand = Variable | np.generic


class Statement(NamedTuple):
    """`result = primitive(*operands)`, on scalars. "dynamic_slice" loads an array's element."""

    result: Variable
    primitive: str
    operands: tuple[Operand, ...]


class ThreadProgram(NamedTuple):
    """A traced thread function. Its arrays are in order of name, and may have any lengths."""

    arrays: tuple[Variable, ...]
    statements: list[Statement]
    stores: dict[str, list[tuple[Operand, Operand]]]
    """The offset and the value of each write, by the array's name."""


def load_element(array: Array, index: ArrayLike) -> Array:
    """`array[index]` in a thread function. The kernel does not check the bounds."""
    return jax.lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def map_threads(
    function: ThreadFunction, thread_count: int, arrays: Mapping[str, Array]
) -> dict[str, Array]:
    """Run `thread_count` threads in plain XLA, and return the arrays that they update."""
    stores = jax.vmap(lambda index: function(index, **arrays))(jax.lax.iota(np.int32, thread_count))
    outputs = {}
    for name, writes in stores.items():
        offsets, values = map(jnp.stack, zip(*writes, strict=True))
        outputs[name] = arrays[name].at[offsets].set(values, unique_indices=True)
    return outputs


def trace_thread_function(
    function: ThreadFunction,
    index_names: Sequence[str],
    dtypes: Mapping[str, DTypeLike],
    expansions: Mapping[str, Callable[..., Array]] | None = None,
) -> ThreadProgram:
    """Trace `function` on arrays of these `dtypes`.

    A primitive that is a key of `expansions` is replaced by the statements of that function.
    """
    arrays = tuple(Variable(name, np.dtype(dtypes[name])) for name in sorted(dtypes))
    indices = [Variable(name, np.dtype(np.int32)) for name in index_names]
    traced, stores = jax.make_jaxpr(
        lambda indices, arrays: function(*indices, **arrays), return_shape=True
    )(
        [jax.ShapeDtypeStruct((), each.dtype) for each in indices],
        {each.name: jax.ShapeDtypeStruct((2,), each.dtype) for each in arrays},
    )
    inliner = _Inliner(expansions or {})
    results = inliner.inline_jaxpr(traced, [*indices, *arrays])
    statements = _remove_dead_arithmetic(inliner.statements, results)
    return ThreadProgram(
        arrays, statements, jax.tree.unflatten(jax.tree.structure(stores), results)
    )


def _remove_dead_arithmetic(statements: list[Statement], results: list[Operand]) -> list[Statement]:
    """Unused loads stay, since they show which consecutive elements can be loaded together."""
    live_names, live_statements = set(_list_names(results)), []
    for statement in reversed(statements):
        if statement.result.name in live_names or statement.primitive == "dynamic_slice":
            live_names.update(_list_names(statement.operands))
            live_statements.append(statement)
    return live_statements[::-1]


def _list_names(operands: Sequence[Operand]) -> list[str]:
    return [each.name for each in operands if isinstance(each, Variable)]


class _Inliner:
    def __init__(self, expansions: Mapping[str, Callable[..., Array]]) -> None:
        self.statements: list[Statement] = []
        self._expansions = expansions

    def inline_jaxpr(self, traced: Any, arguments: Sequence[Operand]) -> list[Operand]:
        """Append the statements of a closed jaxpr, and return its results."""
        jaxpr = traced.jaxpr
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, value in zip(jaxpr.constvars, traced.consts, strict=True):
            values[variable] = variable.aval.dtype.type(np.asarray(value).item())

        def get_operand(atom: Any) -> Operand:
            if isinstance(atom, Literal):
                aval: Any = atom.aval
                return np.asarray(atom.val, aval.dtype).ravel()[0]
            return values[atom]

        for equation in jaxpr.eqns:
            results = self._inline_equation(equation, list(map(get_operand, equation.invars)))
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(get_operand, jaxpr.outvars))

    def _inline_equation(self, equation: Any, operands: list[Operand]) -> list[Operand]:
        primitive, result = equation.primitive.name, equation.outvars[0].aval
        match primitive:
            case "jit":
                return self.inline_jaxpr(equation.params["jaxpr"], operands)
            case "custom_jvp_call":
                return self.inline_jaxpr(equation.params["call_jaxpr"], operands)
            case "optimization_barrier":
                return operands
            case _ if result.size != 1:
                raise NotImplementedError(f"{primitive} has a result of {result}, not a scalar")
            case _ if primitive in self._expansions:
                traced = jax.make_jaxpr(self._expansions[primitive])(result)
                return self.inline_jaxpr(traced, operands)
            case "broadcast_in_dim" | "squeeze" | "copy":
                return operands
            case "convert_element_type" if operands[0].dtype == result.dtype:
                return operands
            case "square" | "integer_pow" if equation.params.get("y", 2) > 0:
                power = operands[0]
                for _ in range(equation.params.get("y", 2) - 1):
                    power = self._append_statement("mul", [power, operands[0]], result.dtype)
                return [power]
            case "add_any":
                primitive = "add"
        return [self._append_statement(primitive, operands, result.dtype)]

    def _append_statement(
        self, primitive: str, operands: list[Operand], dtype: np.dtype
    ) -> Variable:
        result = Variable(f"v{len(self.statements)}", dtype)
        self.statements.append(Statement(result, primitive, tuple(operands)))
        return result
