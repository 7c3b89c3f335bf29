"""Loading and validation of users' Python functions, and detection of edits to them."""

import contextlib
import functools
import inspect
import itertools
import json
import os
import sys
import textwrap
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lattice_flows.config import Config
from lattice_flows.errors import InputError
from lattice_flows.storage.atomic_files import create_corruption_error, write_text
from lattice_flows.storage.function_locations import compute_relative_paths, read_function_record
from lattice_flows.storage.run_directory import RunDirectory
from lattice_flows.storage.source_digests import compute_code_digest, compute_legacy_digests
from lattice_flows.targets.index_checks import describe_index_error, has_index_error
from lattice_flows.targets.user_modules import UserModule

type Parameters = Mapping[str, Any]
_NO_PARAMETERS: Parameters = MappingProxyType({})


class Fingerprint(NamedTuple):
    """The identity of a function. A legacy fingerprint has only `code` and `values`."""

    code: str
    """The digest of the function's file."""
    values: list[float]
    """The function's values at the probe points."""
    dependencies: Mapping[str, str] = {}
    """The digests of the user's modules and data files that it loads, by description."""
    legacy_codes: Sequence[str] = ()
    """The values that `code` can have in a legacy fingerprint of the same file."""
    symmetries: Sequence[str] = ()
    """Of a term of an action, the value of each `Symmetry` that it has on the probe fields."""

    def find_difference(self, other: "Fingerprint") -> str | None:
        """A description of the first part that differs from `other`, or None."""
        if not (
            self.code == other.code
            or self.code in other.legacy_codes
            or other.code in self.legacy_codes
        ):
            return "its code"
        # A dependency in only one fingerprint is a cache, or results from an edit detected here.
        for name, digest in self.dependencies.items():
            if other.dependencies.get(name, digest) != digest:
                return name
        is_close = np.allclose(self.values, other.values, 1e-9, 1e-9)
        return None if is_close else "its value at the probe points"

    def matches(self, other: "Fingerprint") -> bool:
        """Whether `other` identifies the same function."""
        return self.find_difference(other) is None


class UserFunction:
    """A function from one point to a real scalar, named as `file.py:name` or `module:name`."""

    def __init__(
        self,
        location: str,
        parameters: Mapping[str, float] | None = None,
        max_component_count: int = 0,
    ) -> None:
        """With `max_component_count`, the value may be a one-dimensional array up to that size."""
        self._max_component_count = max_component_count
        self.location, self._parameters = location, dict(parameters or {})
        self._module_location, _, self.name = location.rpartition(":")
        if self._module_location.endswith(".py") and not os.path.isfile(self._module_location):
            raise self.create_input_error(
                "cannot be loaded: the file does not exist. Restore it, or give its current path "
                "in the config or with --set"
            )
        with self.translate_exceptions("cannot be loaded"):
            self._module = UserModule(self._module_location)
        namespace = self._module.namespace
        if not callable(namespace.get(self.name)):
            raise InputError(
                f"{self._module_location} defines no function {self.name!r}. Correct the name."
            )
        self._function: Callable[..., Any] = namespace[self.name]
        self._has_index_error = jax.jit(functools.partial(has_index_error, self._evaluate_point))
        self._compiled_call = jax.jit(self.__call__)

    def __call__(self, point: Array, parameters: Parameters = _NO_PARAMETERS) -> Array:
        """The function's value at `point`, or NaN if it uses an out-of-range index there.

        It gets those of the traced `parameters` that it accepts, besides the constructor's.
        """
        value = self._evaluate_point(point, parameters := self.select_parameters(parameters))
        with self.translate_exceptions("failed"):
            is_invalid = self._has_index_error(jax.lax.stop_gradient((point, parameters)))
        return value if is_invalid is None else jnp.where(is_invalid, jnp.nan, value)

    def call_function(self, *arguments: Any, **keywords: Any) -> Any:
        """Call a function of any signature, and record the data files that it reads."""
        with self.translate_exceptions("failed"), self._module.record_data_files():
            return self._function(*arguments, **keywords)

    def evaluate_compiled(self, point: Array, parameters: Parameters) -> float:
        """Return the value at `point`, and record the data files that the function reads."""
        with self.translate_exceptions("failed"), self._module.record_data_files():
            return float(self._compiled_call(point, parameters))

    def select_parameters(self, parameters: Parameters) -> dict[str, Any]:
        """Return those of `parameters` that the function accepts as keyword arguments."""
        arguments = self._list_arguments() if parameters else []
        if any(argument.kind is argument.VAR_KEYWORD for argument in arguments):
            return dict(parameters)
        return {each.name: parameters[each.name] for each in arguments if each.name in parameters}

    def list_missing_parameters(self, parameters: Parameters) -> list[str]:
        """Return the function's arguments that have neither a default nor one of `parameters`."""
        return [
            argument.name
            for argument in self._list_arguments()
            if argument.kind in (argument.POSITIONAL_OR_KEYWORD, argument.KEYWORD_ONLY)
            and argument.default is argument.empty
            and argument.name not in parameters
        ]

    def find_used_parameters(self, point: Array, parameters: Parameters) -> set[str]:
        """Return the names of the `parameters` that enter any operation of the function."""
        selected = self.select_parameters(parameters)
        jaxpr = jax.make_jaxpr(self._evaluate_point)(point, selected).jaxpr
        operands = itertools.chain(jaxpr.outvars, *(equation.invars for equation in jaxpr.eqns))
        used_ids = set(map(id, operands))
        variables = zip(sorted(selected), jaxpr.invars[1:], strict=True)
        return {name for name, variable in variables if id(variable) in used_ids}

    def _list_arguments(self) -> list[inspect.Parameter]:
        """Return the arguments after the point."""
        with self.translate_exceptions("has no signature"):
            return list(inspect.signature(self._function).parameters.values())[1:]

    def _evaluate_point(self, point: Array, parameters: Parameters) -> Array:
        # The user's matrix products enter a weight, so a GPU must not lower their precision.
        with self.translate_exceptions("failed"), jax.default_matmul_precision("highest"):
            returned = self._function(point, **self._parameters, **parameters)
        if not isinstance(returned, Array | np.generic | np.ndarray | float | int):
            raise self.create_input_error(
                f"returned {type(returned).__name__}. Return one real number"
            )
        value = jnp.asarray(returned)
        limit = self._max_component_count
        is_valid_shape = not value.shape or (value.ndim == 1 and 0 < value.size <= limit)
        if not is_valid_shape or jnp.iscomplexobj(value):
            array_remedy = f", or a one-dimensional array of at most {limit}" * bool(limit)
            raise self.create_input_error(
                f"returned {value.dtype} of shape {value.shape} for one point of shape "
                f"{point.shape}. Return one real number, of shape (){array_remedy}"
            )
        return value.astype(float)

    def compute_fingerprint(self, probes: Array | np.ndarray) -> Fingerprint:
        """Evaluate the function on `probes`, `[probe, ...]`, and return its fingerprint.

        NaN raises `InputError`. The caller validates infinite values.
        """
        with self.translate_exceptions("failed"), self._module.record_data_files():
            values = np.asarray(jax.jit(jax.vmap(self))(probes))
        if (is_nan := np.isnan(values).reshape(len(values), -1).any(axis=1)).any():
            raise self._explain_nan(jnp.asarray(probes[is_nan.argmax()]))
        return self.create_fingerprint(values.ravel())

    def create_fingerprint(self, values: np.ndarray) -> Fingerprint:
        """Return the fingerprint with `values`, the results of evaluations at probe points."""
        source = self._module.source
        return Fingerprint(
            code=compute_code_digest(
                self._read_own_source() if self._module_location == "__main__" else source
            ),
            values=values.tolist(),
            dependencies=self._module.compute_dependency_digests(),
            legacy_codes=compute_legacy_digests(source)
            if self._module_location.endswith(".py")
            else [""],
        )

    def _read_own_source(self) -> bytes:
        """Return the function's source without its script, whose other settings may change."""
        try:
            return textwrap.dedent(inspect.getsource(self._function)).encode()
        except (OSError, TypeError):
            return b""

    def explain_index_error(self, point: Array, parameters: Parameters) -> InputError | None:
        """Return the error for the first out-of-range index at `point`, if there is one."""
        arguments = jax.tree.map(jnp.asarray, (point, self.select_parameters(parameters)))
        index_error = describe_index_error(self._evaluate_point, arguments, self._module_location)
        if not index_error:
            return None
        cause, line_number = index_error
        return self.create_input_error(
            f"failed{f' at line {line_number}' if line_number else ''}: {cause}. Keep the "
            'index in range, or state its meaning as in array.at[index].get(mode="clip")'
        )

    def _explain_nan(self, point: Array) -> InputError:
        if index_error := self.explain_index_error(point, {}):
            return index_error
        formatted_point = np.array2string(
            np.ravel(point), threshold=12, separator=", ", max_line_width=1000
        )
        return self.create_input_error(
            f"gives NaN at {formatted_point}. Make it defined at every point"
        )

    def create_input_error(self, message: str) -> InputError:
        """Return an `InputError` with the function's location followed by `message`."""
        return InputError(f"{self.location} {message}.")

    @contextlib.contextmanager
    def translate_exceptions(self, summary: str) -> Iterator[None]:
        """Convert exceptions to an `InputError` with `summary` and the user's line number."""
        try:
            # Standard output is reserved for the result.
            with contextlib.redirect_stdout(sys.stderr):
                yield
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [frame.lineno for frame in frames if frame.filename == self._module_location]
            line_suffix = f" at line {lines[-1]}" if lines else ""
            cause = f"{type(error).__name__}: {str(error).strip().partition(os.linesep)[0]}"
            remedy = _select_remedy(error)
            raise self.create_input_error(
                f"{summary}{line_suffix}: {cause.rstrip('.')}. {remedy}"
            ) from None


def _select_remedy(error: BaseException) -> str:
    if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
        return "Write it with jax.numpy, and jnp.where in place of if"
    if isinstance(error, ModuleNotFoundError):
        return "Install the module, or put it beside the file and import it at the top level"
    if isinstance(error, FileNotFoundError):
        return "Restore the data file, or build its path from __file__"
    if isinstance(error, ValueError) and "lattice" in str(error):
        return "Change theory.lattice, or correct the code"
    if isinstance(error, TypeError) and "argument" in str(error):
        return (
            "Check the call's arguments; an energy gets a point and the keys of target.parameters, "
            "a term the links and those of theory.parameters, a factory the config and those of "
            "model.parameters, and a loss (model, target, batch, progress)"
        )
    return "Correct the code"


def check_functions_deterministic(
    expected: Mapping[str, Fingerprint], actual: Mapping[str, Fingerprint]
) -> None:
    """Raise `InputError` if two loads of a function gave different fingerprints.

    Each rank and each stage reloads the functions, so all loads must agree.
    """
    for description, fingerprint in expected.items():
        if not fingerprint.matches(actual[description]):
            raise InputError(
                f"{description} gives different values each time it is loaded. Seed any random "
                "numbers in its file, and give every node the same file."
            )


def check_functions_unchanged(
    run_directory: RunDirectory, fingerprints: Mapping[str, Fingerprint]
) -> None:
    """Raise `InputError` if `fingerprints`, by description, differ from those in functions.json."""
    if not run_directory.functions.exists():
        return
    try:
        stored = [Fingerprint(*entry) for entry in read_function_record(run_directory.functions)[0]]
    except TypeError as error:
        raise create_corruption_error(run_directory.functions, str(error)) from None
    for expected, (description, actual) in zip(stored, fingerprints.items(), strict=False):
        if difference := actual.find_difference(expected):
            raise InputError(
                f"{description} has been edited since the run was started: {difference} differs "
                f"from {run_directory.functions}. Undo the edit, or start a new run with "
                "another --out."
            )


def record_fingerprints(
    run_directory: RunDirectory, config: Config, fingerprints: Mapping[str, Fingerprint]
) -> None:
    """Write functions.json, for `fingerprints` that have passed `check_functions_unchanged`."""
    entries = list(fingerprints.values())
    relative_paths = compute_relative_paths(config, run_directory.path)
    if not (entries or relative_paths):
        return
    if run_directory.functions.exists():
        stored, stored_paths = read_function_record(run_directory.functions)
        relative_paths = stored_paths | relative_paths
        for index, previous in enumerate(Fingerprint(*entry) for entry in stored[: len(entries)]):
            dependencies = {**previous.dependencies, **entries[index].dependencies}
            entries[index] = entries[index]._replace(
                values=previous.values, dependencies=dependencies
            )
    text = json.dumps({"fingerprints": entries, "relative_paths": relative_paths})
    if not run_directory.functions.exists() or run_directory.functions.read_text() != text:
        write_text(run_directory.functions, text)


def summarise_fingerprints(fingerprints: Mapping[str, Fingerprint]) -> str:
    """Return `fingerprints` as JSON with 16 values each, for the attribute `functions`."""
    return json.dumps(
        {
            os.path.basename(name): fingerprint._replace(values=fingerprint.values[:16])
            for name, fingerprint in fingerprints.items()
        }
    )


def find_edited_functions(first_summary: str, second_summary: str) -> list[str]:
    """Return the names whose fingerprints differ in two results of `summarise_fingerprints`."""
    first, second = json.loads(first_summary), json.loads(second_summary)
    shared_names = (name for name in first if name in second)
    return [
        name
        for name in shared_names
        if not Fingerprint(*first[name]).matches(Fingerprint(*second[name]))
    ]
