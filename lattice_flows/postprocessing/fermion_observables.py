"""The pion's correlator and effective mass."""

import math
from dataclasses import replace

import numpy as np

from lattice_flows.analysis.components import list_component_names
from lattice_flows.analysis.quantities import Definitions, DerivedQuantity
from lattice_flows.analysis.result import summarise_proposal_weights
from lattice_flows.analysis.series import Proposals
from lattice_flows.analysis.signs import SIGN_NAME
from lattice_flows.config import Config, TheoryConfig
from lattice_flows.postprocessing.observable_family import ObservableFamily


def compute_effective_mass(correlator: np.ndarray) -> np.ndarray:
    """Return m(t) = arccosh[(C(t − 1) + C(t + 1)) / 2 C(t)] at t = 1 … ⌊T/2⌋, from C `[T]`.

    It is exact for C ∝ cosh m(t − T/2). C is symmetric about T/2, so later times repeat these.
    """
    ratios = (np.roll(correlator, 1) + np.roll(correlator, -1)) / (2 * correlator)
    return np.arccosh(ratios[1 : len(correlator) // 2 + 1])


def find_divergent_names(config: Config, proposals: Proposals) -> set[str]:
    """Return the pion's columns if `proposals` are of one Wilson flavour with a varying sign.

    The weight then has a simple zero where |D⁻¹|² has a double pole, so the variance is infinite.
    """
    if not isinstance(config, TheoryConfig) or getattr(config.theory.fermions, "flavours", 0) != 1:
        return set()
    signed = replace(proposals, sign=proposals.observables.get(SIGN_NAME))
    if math.isclose(summarise_proposal_weights(signed, len(signed)).mean_sign, 1):
        return set()
    return set(list_component_names("pion_correlator", config.theory.lattice[-1:]))


def _build_quantities(config: TheoryConfig) -> Definitions:
    if not config.theory.fermions:
        return {}
    times = range(1, config.theory.lattice[-1] // 2 + 1)
    return {
        "pion_effective_mass": DerivedQuantity(
            ("pion_correlator",), compute_effective_mass, coordinates=times
        )
    }


FERMION_FAMILY = ObservableFamily(_build_quantities)
