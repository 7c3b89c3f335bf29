"""The measurements along the gradient flow. Each has its own flow, and so its own config key."""

import jax.numpy as jnp
from jax import Array

from gauge.groups import GROUPS, Group
from gauge.lattice import Links
from gauge.observables.gradient_flow import measure_gradient_flow, measure_smoothed_field, scales
from gauge.plaquette_weights import PlaquetteWeights
from lattice_flows.analysis import sector_names
from lattice_flows.analysis.frozen_topology import MIN_SECTOR_TIME, can_topology_freeze
from lattice_flows.config.observables import Observables
from lattice_flows.config.theory import Theory
from lattice_flows.targets.plaquette_weights import build_plaquette_weights
from lattice_flows.targets.target import MeasurementFunction

FLOWED_COLUMN_NAMES = "flowed_energy", "flowed_plaquette", *sector_names.FLOWED_CHARGE_NAMES
SCALE_COLUMN_NAMES = sector_names.SCALE_ENERGY_NAME, *sector_names.SCALE_CHARGE_NAMES


def build_flowed_measurement(
    theory: Theory, observables: Observables
) -> MeasurementFunction | None:
    """Return the measurement of `observables.flow_times`, or None if there are none."""
    if not (times := observables.flow_times):
        return None
    group, (charge_name, squared_name, sector_name) = GROUPS[theory.group], FLOWED_COLUMN_NAMES[2:]
    weights = build_plaquette_weights(theory)

    def measure_flow(links: Links) -> dict[str, Array]:
        energy, charge, plaquette = measure_gradient_flow(
            group, links, times, weights=weights
        ).means
        values = {"flowed_energy": energy, "flowed_plaquette": plaquette}
        if len(links) == 4:
            values |= {charge_name: charge, squared_name: charge**2}
        return values | ({sector_name: charge[-1]} if _resolves_sector(theory, times[-1]) else {})

    return measure_flow


def build_scale_measurement(theory: Theory, observables: Observables) -> MeasurementFunction | None:
    """Return the measurement of t²E and Q² for `observables.scales`, or None if that is false.

    After a configuration's flow has stopped, its columns repeat their last values.
    """
    if not observables.scales:
        return None
    group, times = GROUPS[theory.group], scales.list_scale_times(theory.lattice)
    max_t2_energy = scales.STOP_FACTOR * scales.compute_threshold(group)
    energy_name, squared_name, sector_name = SCALE_COLUMN_NAMES
    weights = build_plaquette_weights(theory)

    def measure_scales(links: Links) -> dict[str, Array]:
        stop_energies = [max_t2_energy / time**2 for time in times]
        (energy, charge, _), time, _ = measure_gradient_flow(
            group, links, times, stop_energies, weights=weights
        )
        values = {energy_name: time**2 * energy, squared_name: charge**2}
        return values | ({sector_name: charge[-1]} if _resolves_sector(theory, times[-1]) else {})

    return measure_scales


def measure_monitor_datasets(
    group: Group, links: Links, weights: PlaquetteWeights
) -> dict[str, Array]:
    """Return `MONITOR_DATASETS`, each `[batch]`. The energy is never 0, the mark of no value."""
    energy, charge, _ = measure_smoothed_field(group, links, weights)
    values = jnp.maximum(energy, 1e-30), charge
    return dict(zip(sector_names.MONITOR_DATASETS, values, strict=True))


def _resolves_sector(theory: Theory, time: float) -> bool:
    return time >= MIN_SECTOR_TIME and can_topology_freeze(GROUPS[theory.group], theory.lattice)
