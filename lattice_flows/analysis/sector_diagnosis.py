"""Whether heat-bath chains sampled the sectors of `gauge.sectors` with the correct probabilities.

Chains that all stay in one sector agree with each other, so they pass tests of convergence. The
tests here compare the fraction of rows outside that sector with what the action implies.
"""

import functools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gauge.actions import Action, Symmetry
from gauge.lattice import list_planes
from gauge.sectors import estimate_flux_probability, has_twist_sectors, list_fluxes
from lattice_flows.analysis.diagnostics import Diagnostic, DiagnosticCode
from lattice_flows.analysis.frozen_topology import find_undersampled_charge_names
from lattice_flows.analysis.multiple_chains import ChainLayout
from lattice_flows.analysis.sector_names import is_centre_odd, parse_centre_difference_name
from lattice_flows.analysis.series import Column, iterate_chunks, map_columns

# An unsampled probability p biases a mean by p √rows (Δ/σ) errors, where Δ/σ is the observable's
# shift between sectors in standard deviations. These bound p √rows, with and without evidence
# that the chains can leave the other sectors.
_MOBILE_TOLERANCE, _STRICT_TOLERANCE = 0.5, 0.05
_MIN_TOLERANCE_ROW_COUNT = 2500
_MIN_HOT_START_COUNT = 4
# Chains that mixed while thermalising may miss this many rows by chance.
_POISSON_ROW_COUNT = 8
# With this many changes of sector, and one per chain, the tests of convergence suffice.
_MIN_TRANSITION_COUNT = 32
_MAX_ONE_SIDED_FRACTION = 0.9
_MAX_CENTRE_PULL = 4
# By dimension, the U(1) coupling above which the flux needs hundreds of sweeps to change.
_FREEZING_BETAS = {2: 5.0, 3: 2.0, 4: 1.0}
_PLAQUETTE_AT_FREEZING = 0.8


@dataclass(frozen=True)
class SectorDiagnosis:
    """The columns whose errors are invalid, by cause."""

    unmixed_names: set[str]
    """The columns that are not in equilibrium."""
    undersampled_names: set[str]
    """The columns whose other sectors were visited too rarely to give an error, if at all."""
    centre_biased_names: set[str]
    """The columns that a frozen centre sector biases. No other column is affected."""
    is_flux_mobile: bool
    """Whether every recorded flux changed sector often."""

    @property
    def names_without_error(self) -> set[str]:
        """The union of the three sets."""
        return self.unmixed_names | self.undersampled_names | self.centre_biased_names


class _Occupancy(NamedTuple):
    is_mobile: bool
    is_sampled: bool
    """Whether the other sectors have at least half of their expected probability."""
    is_sufficient: bool
    """Whether the probability that is missing is within the tolerance."""
    is_negligible: bool
    """Whether the expected and the observed probability are both within the tolerance."""


def diagnose_sectors(
    action: Action,
    columns: Mapping[str, Column],
    chain_layout: ChainLayout,
    failing_names: Collection[str],
    thermalised_names: Collection[str] = (),
) -> SectorDiagnosis:
    """Revise `failing_names`, the `columns` that failed the tests of convergence, using `action`.

    `thermalised_names` are the columns that passed on earlier sweeps of the same chains.
    """
    weights, dimension_count = action.plaquette_weights, len(action.lattice)
    # The estimate of a flux's probability accounts for the asymmetry of a twist.
    for symmetry in (Symmetry.CENTRE,) if weights.twists else Symmetry:
        action.require_symmetry(symmetry, "The test of the chains' sectors")
    unmixed_names, undersampled_names, mobilities = set(failing_names), set(), []
    fluxes = list_fluxes(action.group, dimension_count, weights)
    recorded_fluxes = {name: flux for name, flux in fluxes.items() if name in columns}
    has_twists = has_twist_sectors(action)
    loop_names = action.loop_weights if recorded_fluxes or has_twists else ()
    loop_means = {name: _compute_mean(columns[name]) for name in loop_names}

    for name, flux in recorded_fluxes.items():
        probability = estimate_flux_probability(action, flux.plane, loop_means)
        twist = weights.get_twist(flux.plane, dimension_count)
        labels = map_columns(functools.partial(_label_fluxes, twist), columns[name])
        occupancy = _measure_occupancy(labels, chain_layout, probability, name in thermalised_names)
        names = {name, f"{name}_squared"} & columns.keys()
        mobilities.append(occupancy.is_mobile)
        if not occupancy.is_sampled:
            undersampled_names |= names
        if not occupancy.is_sufficient:
            unmixed_names |= names
        elif occupancy.is_negligible:
            undersampled_names |= names & unmixed_names
            unmixed_names -= names

    if has_twists:
        labels, probability = _label_twists(action, columns["plaquette"], loop_means["plaquette"])
        occupancy = _measure_occupancy(
            labels, chain_layout, probability, "plaquette" in thermalised_names
        )
        if not occupancy.is_sufficient:
            unmixed_names.add("plaquette")

    rare_charge_names = find_undersampled_charge_names(columns)
    undersampled_names |= rare_charge_names
    unmixed_names -= rare_charge_names

    centre_biased_names = find_centre_biased_names(columns, chain_layout, failing_names)
    return SectorDiagnosis(
        unmixed_names, undersampled_names, centre_biased_names, any(mobilities) and all(mobilities)
    )


def find_centre_biased_names(
    columns: Mapping[str, Column], chain_layout: ChainLayout, failing_names: Collection[str]
) -> set[str]:
    """Return the observables whose centre-odd part is in `failing_names` or has a nonzero mean."""
    biased_names = set()
    for name in filter(is_centre_odd, columns):
        mean = chain_layout.estimate_mean(columns[name])
        max_mean = 0 if mean.frozen else _MAX_CENTRE_PULL * mean.error
        if name in failing_names or abs(mean.value) > max_mean:
            biased_names.add(parse_centre_difference_name(name) or name)
    return biased_names


def diagnose_path_flux(
    action: Action, from_beta: float, log_z_error: float, diagnosis: SectorDiagnosis
) -> list[Diagnostic]:
    """Test an integration from `from_beta` to `action.beta`, whose chains record no flux.

    `diagnosis` is of the ensemble at `action.beta`. If its flux moves, so does that of every lower
    coupling. Otherwise log Z can miss the probability of the other sectors where they freeze.
    """
    group, dimensions = action.group, len(action.lattice)
    if not group.is_abelian or (diagnosis.is_flux_mobile and from_beta < action.beta):
        return []
    low_beta, high_beta = sorted((from_beta, action.beta))
    weights = action.plaquette_weights
    # The planes with the largest coupling freeze first.
    factor = max(
        weights.get_anisotropy_factor(each, dimensions) for each in list_planes(dimensions)
    )
    freezing_beta = _FREEZING_BETAS[dimensions] * (1 if group.rank == 1 else 1.5) / factor
    freezing_beta = max(freezing_beta, low_beta)
    if high_beta <= freezing_beta:
        return []
    loop_means = dict.fromkeys(action.loop_weights, _PLAQUETTE_AT_FREEZING)
    missed_log_z = sum(
        -math.log1p(
            -estimate_flux_probability(action.replace_beta(freezing_beta), flux.plane, loop_means)
        )
        for flux in list_fluxes(group, dimensions, weights).values()
    )
    if missed_log_z < log_z_error:
        return []
    remedy = f"Keep the path below beta = {freezing_beta:g}"
    if from_beta > action.beta:
        remedy = "Swap path.from_beta and theory.beta, so that the ensemble measures the flux there"
    elif dimensions == 2:
        remedy = 'Set sample.method = "flow"'
    message = (
        f"The flux of the path's chains can freeze above beta = {freezing_beta:g}, which could "
        f"change log Z by {missed_log_z:.2g}. {remedy} in a new run."
    )
    return [Diagnostic(DiagnosticCode.FROZEN_PATH_FLUX, message)]


def _label_fluxes(twist: float, fluxes: np.ndarray) -> np.ndarray:
    """The integer that each of `fluxes` adds to the `twist` of its plane."""
    return np.round(fluxes - twist)


def _label_twists(action: Action, plaquettes: Column, mean: float) -> tuple[Column, float]:
    """A column that is 1 where a plane is twisted against the majority, and its probability."""
    plane_count = len(list_planes(len(action.lattice)))
    # The fraction of its mean that the plaquette loses when the centre twists one plane.
    loss = (1.5 if action.group.colour_count == 3 else 2) / plane_count
    threshold = (1 - loss / 2) * mean
    labels = map_columns(
        lambda values: 1.0 * (np.sign(mean) * (values - threshold) < 0), plaquettes
    )
    weight = math.exp(-action.beta * max(action.loop_weights["plaquette"] * mean * loss, 0))
    return labels, weight / (1 + weight)


def _measure_occupancy(
    labels: Column, chain_layout: ChainLayout, probability: float, is_thermalised: bool
) -> _Occupancy:
    """Compare integer sector `labels` with the expected `probability` that they are not 0."""
    row_count, outside_count, transition_count = len(labels), 0, 0
    for rows in iterate_chunks(row_count):
        start = max(rows.start - 1, 0)
        values = labels[start : rows.stop]
        outside_count += int(np.count_nonzero(values[rows.start - start :]))
        changed_rows = start + 1 + np.flatnonzero(values[1:] != values[:-1])
        transition_count += int(np.isin(changed_rows, chain_layout.edges, invert=True).sum())
    fraction = outside_count / row_count
    is_mobile = transition_count >= max(_MIN_TRANSITION_COUNT, len(chain_layout.lengths))

    scale = max(row_count, _MIN_TOLERANCE_ROW_COUNT) ** -0.5
    # Above the strict tolerance, thermalisation passes only chains that changed sector.
    has_moved = is_thermalised and probability > _STRICT_TOLERANCE / _MIN_TOLERANCE_ROW_COUNT**0.5
    can_leave = has_moved or chain_layout.is_hot_start.sum() >= _MIN_HOT_START_COUNT
    tolerance = scale * (_MOBILE_TOLERANCE if can_leave else _STRICT_TOLERANCE)
    missing = probability - 2 * fraction - has_moved * _POISSON_ROW_COUNT / row_count
    # Sector 0 is the most probable, so chains that rarely leave another one are frozen too.
    is_one_sided = abs(_compute_mean(map_columns(np.sign, labels))) > _MAX_ONE_SIDED_FRACTION
    return _Occupancy(
        is_mobile,
        is_sampled=is_mobile or probability <= 2 * fraction,
        is_sufficient=is_mobile or (missing <= tolerance and not is_one_sided),
        is_negligible=max(probability, fraction) <= tolerance,
    )


def _compute_mean(column: Column) -> float:
    return float(sum(column[rows].sum() for rows in iterate_chunks(len(column))) / len(column))
