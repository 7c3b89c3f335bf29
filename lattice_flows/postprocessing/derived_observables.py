"""The observables of a gauge theory that are functions of other means."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from gauge.actions import Action, Symmetry
from gauge.groups import GROUPS
from gauge.loops import wilson_loop_name
from gauge.observables import charge_names
from gauge.sectors import is_flux_name
from lattice_flows.analysis.quantities import (
    HIDDEN_PREFIX,
    SIGN_WEIGHT_NAME,
    Definitions,
    DerivedQuantity,
)
from lattice_flows.analysis.series import Column, map_columns
from lattice_flows.analysis.signs import SIGN_NAME
from lattice_flows.config import TheoryConfig
from lattice_flows.config.observables import compute_creutz_exponents
from lattice_flows.postprocessing.fermion_observables import FERMION_FAMILY
from lattice_flows.postprocessing.gradient_flow_observables import GRADIENT_FLOW_FAMILY
from lattice_flows.postprocessing.polyakov_observables import POLYAKOV_FAMILY
from lattice_flows.postprocessing.potential_observables import POTENTIAL_FAMILY
from lattice_flows.targets.builders import build_action

FAMILIES = (POLYAKOV_FAMILY, FERMION_FAMILY, POTENTIAL_FAMILY, GRADIENT_FLOW_FAMILY)

_SQUARED_DEVIATION_NAME = f"{HIDDEN_PREFIX}energy - origin)²"


@dataclass(frozen=True)
class DerivedObservables:
    """The specific heat, topological susceptibilities, Creutz ratios and `FAMILIES` of `config`."""

    config: TheoryConfig
    energy_origin: float = 0.0
    """A typical energy, subtracted before squaring to avoid cancellation in the variance."""

    @classmethod
    def from_columns(cls, config: TheoryConfig, measured: Mapping[str, Column]) -> Self:
        """Set `energy_origin` to the median energy of the first 101 rows of `measured`."""
        return cls(
            config, float(np.median(np.nan_to_num(cls(config).build_energy_column(measured)[:101])))
        )

    def build_energy_column(self, measured: Mapping[str, Column]) -> Column:
        """Return E = ∂S/∂β, [row], from the `measured` loops. Other terms do not depend on β."""
        return map_columns(
            self._compute_energy, *(measured[name] for name in self._loop_action.loop_weights)
        )

    def build_columns(self, measured: Mapping[str, Column]) -> dict[str, Column]:
        """Return the `measured` columns except flux sectors, and the inputs of the quantities.

        A determinant's sign becomes a weight.
        """
        squared_deviation = map_columns(
            lambda energy: (energy - self.energy_origin) ** 2, self.build_energy_column(measured)
        )
        estimated = {name: each for name, each in measured.items() if not is_flux_name(name)}
        if self.config.theory.fermions and SIGN_NAME in estimated:
            estimated[SIGN_WEIGHT_NAME] = estimated.pop(SIGN_NAME)
        for family in FAMILIES:
            estimated |= family.build_columns(measured)
        return {**estimated, _SQUARED_DEVIATION_NAME: squared_deviation}

    def build_quantities(self, beta: float) -> Definitions:
        """Return the quantities by name, as functions of the means of `build_columns`.

        The specific heat is `beta`² Var(E) / V and a susceptibility is Var(Q) / V, for V sites.
        With an open boundary, the susceptibility's V omits one slice.
        """
        theory = self.config.theory

        def compute_specific_heat(squared_deviation: Any, *loop_means: Any) -> Any:
            return (
                beta**2
                / theory.site_count
                * (
                    squared_deviation
                    - (self._compute_energy(*loop_means) - self.energy_origin) ** 2
                )
            )

        input_names = _SQUARED_DEVIATION_NAME, *self._loop_action.loop_weights
        quantities: dict[str, Any] = {
            "specific_heat": DerivedQuantity(input_names, compute_specific_heat, is_analytic=True)
        }
        has_zero_mean = build_action(theory).has_symmetry(Symmetry.CHARGE_REVERSAL)
        for charge in charge_names(GROUPS[theory.group], len(theory.lattice)):
            quantities[charge.replace("charge", "susceptibility")] = DerivedQuantity(
                (f"{charge}_squared",) if has_zero_mean else (f"{charge}_squared", charge),
                lambda squared, mean=0: (squared - mean**2) / theory.cell_count,
                is_analytic=True,
            )
        for width, duration in self.config.observables.creutz_ratios:
            quantities[f"creutz_ratio_{width}x{duration}"] = _build_creutz_ratio(width, duration)
        for family in FAMILIES:
            quantities |= family.build_quantities(self.config)
        return quantities

    @functools.cached_property
    def _loop_action(self) -> Action:
        return build_action(self.config.theory).loop_action

    def _compute_energy(self, *loop_means: Any) -> Any:
        return self._loop_action.compute_energy_from_means(
            dict(zip(self._loop_action.loop_weights, loop_means, strict=True))
        )


def _build_creutz_ratio(width: int, duration: int) -> DerivedQuantity:
    exponents = compute_creutz_exponents(width, duration)
    return DerivedQuantity(
        tuple(wilson_loop_name(*size) for size in exponents),
        lambda *loop_means: -np.dot(list(exponents.values()), np.log(loop_means)),
        takes_logarithms=True,
        is_analytic=True,
    )
