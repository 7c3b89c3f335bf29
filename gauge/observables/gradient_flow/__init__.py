"""Wilson's gradient flow dU/dt = Z(U) U (arXiv:1006.4518), and the clover observables along it.

Z is minus the algebra's part of a link times its staples, so a weak field obeys the heat equation.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gauge.groups import Group
from gauge.lattice import Links
from gauge.observables.gradient_flow.operators import CloverMeans, FlowOperators, sum_field
from gauge.observables.gradient_flow.twists import create_flow_operators
from gauge.plaquette_weights import UNIFORM_WEIGHTS, PlaquetteWeights

TOLERANCE = 5e-3
"""The default bound on a step's error estimate, relative to the step's change of the links."""

# Lüscher's third-order scheme in low-storage form. For each stage: a and b of the stencil, and the
# weight of X in the difference from the second-order step exp(2 h Z₁ - h Z₀).
_STAGES = np.array([[0, 1 / 4, 3 / 16], [-17 / 32, 8 / 9, -10 / 9], [-32 / 27, 3 / 4, 3 / 4]])
_INITIAL_STEP_SIZE, _SAFETY_FACTOR, _MAX_GROWTH = 0.01, 0.9, 2.0
# Per link. It keeps rounding errors from shrinking the steps at a stationary field.
_ABSOLUTE_TOLERANCE = 1e-12
# Euler's method is stable below 1/8 in four dimensions.
_EULER_STEP_SIZE, _EULER_STEP_COUNT = 0.11, 14
SMOOTHING_TIME = _EULER_STEP_SIZE * _EULER_STEP_COUNT
"""The flow time of `measure_smoothed_field`."""


class FlowHistory(NamedTuple):
    """The measurements along the flow, each `[time, configuration]`."""

    means: CloverMeans
    time: Array
    """The requested time, or the earlier one at which the configuration's flow stopped."""
    step_count: Array
    """The number of steps so far, rejected ones included."""


class _FlowState(NamedTuple):
    field: Array
    time: Array
    step_size: Array
    step_count: Array


def measure_gradient_flow(
    group: Group,
    links: Links,
    times: Sequence[float],
    stop_energies: Sequence[float] | None = None,
    tolerance: float = TOLERANCE,
    weights: PlaquetteWeights = UNIFORM_WEIGHTS,
) -> FlowHistory:
    """Flow `links` in float64, and measure them at the increasing `times`.

    Each configuration has its own step sizes, so its results do not depend on the others. Its flow
    stops once its energy at a time exceeds that time's entry of `stop_energies`. The plaquettes
    of the flow and of the clover have the twists of `weights`.
    """
    operators = create_flow_operators(group, links, weights)
    limits = np.full(len(times), np.inf) if stop_energies is None else stop_energies
    schedule = np.array([times, limits], float).T

    def flow_field(field: Array) -> FlowHistory:
        zeros = jnp.zeros(field.shape[-1])

        def advance_flow(
            carry: tuple[_FlowState, CloverMeans, Array], entry: Array
        ) -> tuple[tuple[_FlowState, CloverMeans, Array], FlowHistory]:
            (state, means, is_stopped), (time, stop_energy) = carry, entry
            end_time = jnp.where(is_stopped, state.time, time)
            state = jax.lax.while_loop(
                lambda state: (state.time < end_time).any(),
                lambda state: _attempt_step(operators, state, end_time, tolerance),
                state,
            )
            means = jax.lax.cond(
                is_stopped.all(), lambda _: means, operators.measure_clover, state.field
            )
            carry = state, means, is_stopped | (means.energy > stop_energy)
            return carry, FlowHistory(means, state.time, state.step_count)

        state = _FlowState(field, zeros, zeros + _INITIAL_STEP_SIZE, zeros)
        carry = state, CloverMeans(zeros, zeros, zeros), zeros.astype(bool)
        return jax.lax.scan(advance_flow, carry, jnp.asarray(schedule))[1]

    return operators.map_configurations(flow_field, links, np.float64)


def measure_smoothed_field(
    group: Group, links: Links, weights: PlaquetteWeights = UNIFORM_WEIGHTS
) -> CloverMeans:
    """The observables, `[configuration]`, after Euler steps in float32 up to `SMOOTHING_TIME`.

    It is about twenty times cheaper than the accurate flow, and resolves the topological sector.
    """
    operators = create_flow_operators(group, links, weights)

    def smooth_field(field: Array) -> CloverMeans:
        field, _ = jax.lax.fori_loop(
            0,
            _EULER_STEP_COUNT,
            lambda _, carry: operators.apply_stage(*carry, 0, _EULER_STEP_SIZE, 1),
            (field, operators.create_increments(field)),
        )
        return operators.measure_clover(field)

    return operators.map_configurations(smooth_field, links, np.float32)


def _attempt_step(
    operators: FlowOperators, state: _FlowState, end_time: Array, tolerance: float
) -> _FlowState:
    """Take or reject one of the equal steps that remain until `end_time` `[configuration]`."""
    remaining_time = end_time - state.time
    is_active = remaining_time > 0
    remaining_count = jnp.maximum(jnp.ceil(remaining_time / state.step_size - 1e-9), 1)
    step_size = remaining_time / remaining_count

    def apply_stage(carry: tuple[Array, ...], stage: Array) -> tuple[tuple[Array, ...], None]:
        (field, increments, errors), (decay, weight, error_weight) = carry, stage
        field, increments = operators.apply_stage(field, increments, decay, step_size, weight)
        return (field, increments, errors + error_weight * increments), None

    zeros = operators.create_increments(state.field)
    carry: tuple[Array, ...] = state.field, zeros, zeros
    field, increments, errors = jax.lax.scan(apply_stage, carry, jnp.asarray(_STAGES))[0]
    # The last increment is 4/9 of h Z at leading order.
    bound = (tolerance * 9 / 4) ** 2 * sum_field(increments**2)
    bound += _ABSOLUTE_TOLERANCE**2 * zeros[0, ..., 0].size
    # A field that is not finite takes the largest steps, so that the loop ends.
    error_ratio = jnp.nan_to_num(jnp.sqrt(sum_field(errors**2) / bound), nan=0.0, posinf=0.0)
    is_accepted = is_active & (error_ratio <= 1)

    # The relative error estimate grows as h². The Laplacian's eigenvalues reach 4 D, and the
    # scheme is stable while h times that is below 2.5.
    max_size = jnp.minimum(_MAX_GROWTH * state.step_size, 0.5 / len(operators.lattice))
    next_size = jnp.minimum(_SAFETY_FACTOR * step_size / jnp.sqrt(error_ratio), max_size)
    next_time = jnp.where(remaining_count == 1, end_time, state.time + step_size)
    return _FlowState(
        jnp.where(is_accepted, field, state.field),
        jnp.where(is_accepted, next_time, state.time),
        jnp.where(is_active, next_size, state.step_size),
        state.step_count + is_active,
    )
