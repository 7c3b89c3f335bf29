"""The parameters that reweighting can change: those that multiply a recorded column in S."""

import functools
from collections.abc import Collection, Mapping

import numpy as np

from lattice_flows.analysis.series import Column, map_columns
from lattice_flows.config.theory import MAX_ANISOTROPY, MAX_BETA, Theory, format_derivative_name
from lattice_flows.errors import InputError
from lattice_flows.storage.ensemble import Ensemble
from lattice_flows.targets.builders import build_action

RECTANGLE_KEY, ANISOTROPY_KEY, TERM_PREFIX = (
    "theory.rectangle",
    "theory.anisotropy",
    "theory.parameters.",
)
LOOP_KEYS = RECTANGLE_KEY, ANISOTROPY_KEY
"""They change the weights of the loops in S / β."""
POOLED_KEYS = {"theory.beta", "theory.action", "theory.parameters", *LOOP_KEYS}
"""The config keys in which runs that are reweighted together may differ."""

_LIMITS = {
    "beta": (0, MAX_BETA),
    "theta": (-1000, 1000),
    RECTANGLE_KEY: (-2, 0.125),
    ANISOTROPY_KEY: (1 / MAX_ANISOTROPY, MAX_ANISOTROPY),
}
_TERM_LIMITS = -1e100, 1e100
# At this rectangle coefficient or anisotropy, no loop has the weight 0 or that of another.
_GENERIC_VALUE = 0.1

Point = Mapping[str, float]
"""Values of "beta", "theta", `LOOP_KEYS` and "theory.parameters.NAME"."""


def get_limits(key: str) -> tuple[float, float]:
    """Return the lowest and the highest value of the parameter `key`."""
    return _LIMITS.get(key, _TERM_LIMITS)


def get_parameters(theory: Theory) -> Point:
    """Return every parameter of `theory` that a `Point` can name."""
    return {
        "beta": theory.beta,
        RECTANGLE_KEY: theory.rectangle_coefficient,
        ANISOTROPY_KEY: theory.anisotropy,
        **{TERM_PREFIX + name: value for name, value in theory.parameters.items()},
    }


def replace_parameters(theory: Theory, point: Point) -> Theory:
    """Return `theory` with the values of `point`, other than θ."""
    values = {**get_parameters(theory), **point}
    rectangle = {"action": "wilson", "rectangle": values[RECTANGLE_KEY]}
    return theory.model_copy(
        update={
            "beta": values["beta"],
            "anisotropy": values[ANISOTROPY_KEY],
            "parameters": {name: values[TERM_PREFIX + name] for name in theory.parameters},
            **(rectangle if RECTANGLE_KEY in point else {}),
        }
    )


def format_point(point: Point) -> str:
    """Return text such as "beta = 2, theory.rectangle = -0.1"."""
    return ", ".join(f"{key} = {value:g}" for key, value in point.items())


class LinearAction:
    """The part of the S of `theory` that depends on β and `keys`, as Σ coupling · energy.

    A loop's energy is 1 − its recorded mean, and that of a user's parameter p is the recorded
    ∂S/∂p. Raises `InputError` unless all `ensembles` have those columns.
    """

    def __init__(
        self, theory: Theory, keys: Collection[str], ensembles: Mapping[str, Ensemble]
    ) -> None:
        self._theory, self._loop_keys = theory, [key for key in LOOP_KEYS if key in keys]
        self._get_loop_weights = functools.cache(self._compute_loop_weights)
        self._derivative_names = {
            key: format_derivative_name(key.removeprefix(TERM_PREFIX))
            for key in keys
            if key.startswith(TERM_PREFIX)
        }
        generic_weights = self._get_loop_weights(*[_GENERIC_VALUE] * len(self._loop_keys))
        # At an anisotropy of 1, all plaquettes are one term.
        self._loop_names = list(dict.fromkeys(["plaquette", *generic_weights]))
        for run, ensemble in ensembles.items():
            self._require_columns(run, ensemble.proposals.observables)

    def compute_couplings(self, point: Point) -> np.ndarray:
        """Return the coupling of each term at `point`, `[term]`."""
        weights = self._get_loop_weights(*(point[key] for key in self._loop_keys))
        loop_couplings = [point["beta"] * weights.get(name, 0) for name in self._loop_names]
        return np.array([*loop_couplings, *(point[key] for key in self._derivative_names)])

    def build_energies(self, measured: Mapping[str, Column]) -> list[Column]:
        """Return the energy of each term, from the `measured` columns."""
        deficits = [map_columns(lambda mean: 1 - mean, measured[name]) for name in self._loop_names]
        return [*deficits, *(measured[name] for name in self._derivative_names.values())]

    def _compute_loop_weights(self, *values: float) -> dict[str, float]:
        theory = replace_parameters(self._theory, dict(zip(self._loop_keys, values, strict=True)))
        return build_action(theory).loop_action.loop_weights

    def _require_columns(self, run: str, column_names: Collection[str]) -> None:
        for key, name in self._derivative_names.items():
            if key not in get_parameters(self._theory):
                raise InputError(
                    f"{key} is not a parameter of the runs, which have "
                    f"{', '.join(self._theory.parameters) or 'none'}. Correct the name."
                )
            if name not in column_names:
                raise InputError(
                    f"{key} cannot be reweighted, since the action is not linear in it. Give runs "
                    "at one value, and start a run for any other."
                )
        if ANISOTROPY_KEY in self._loop_keys and (
            self._theory.fermions or "rectangle" in self._loop_names
        ):
            raise InputError(
                f"{ANISOTROPY_KEY} is not defined with rectangles or fermions. Give runs of "
                "Wilson's gauge action alone."
            )
        if missing_names := [name for name in self._loop_names if name not in column_names]:
            key, example = (
                (RECTANGLE_KEY, -0.001) if "rectangle" in missing_names else (ANISOTROPY_KEY, 1.001)
            )
            raise InputError(
                f"{key} cannot be reweighted from {run}, which has its default value and so did "
                f"not record {missing_names[0]}. Give runs at other values, such as {example}."
            )
