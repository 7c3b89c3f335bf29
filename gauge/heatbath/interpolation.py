"""The heat bath of S_λ = (1 - λ) S₀ + λ S₁ for two sums of loops, with one λ per chain.

Where the actions differ on few plaquettes, each pass over the lattice is followed by local sweeps
of the links near them. Every update preserves the equilibrium, and only those links enter dS/dλ.
"""

import math
from dataclasses import dataclass, field
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gauge.action_paths import ActionPath
from gauge.actions import Action, LoopTerm
from gauge.heatbath.checkerboard import Checkerboard
from gauge.heatbath.in_sweep_estimator import InSweepEstimator
from gauge.heatbath.neighbour_table import build_neighbour_table, list_staples
from gauge.heatbath.random_counter import RandomCounter
from gauge.heatbath.staple_weights import StapleWeights, tabulate_plaquette_values
from gauge.lattice import list_planes

# Local sweeps update the links of the differing plaquettes and up to this many shells around them,
# if those are at most this fraction of the lattice.
_MAX_SHELL_COUNT, _MAX_LOCAL_FRACTION = 1, 0.25
# A local size is a multiple of this, so that it fills the lanes of a vector.
_LOCAL_SIZE_STEP = 4
# The limits of the local sweeps after one full pass, and of the passes in each.
_MAX_LOCAL_SWEEP_COUNT, _MAX_LOCAL_PASS_COUNT = 32, 8
# Local sweep k adds k times this to the sweep index, which stays within its stream domain.
_LOCAL_SWEEP_STRIDE = 1 << 36


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LoopDifference:
    """The coefficients of the loops of S₀ and of S₁ - S₀, including β. They are host arrays."""

    layout: Action
    """An action with the loop shapes of both."""
    plaquette_values: np.ndarray
    """`[3, plane, x₀, …]`, complex: the coefficient in S₀, its change, and the segment."""
    rectangle_values: np.ndarray
    """The same `[3]` values for every rectangle."""
    constant: float
    """dS/dλ of one segment, less the energy that `InSweepEstimator` gives for `layout`."""
    segment_count: int
    distances: np.ndarray
    """`[μ, site]`: the shell of each link, or one beyond the local shells."""
    local_size: int = field(metadata={"static": True})
    """The number of links of each colour in a local sweep; 0 without local sweeps."""

    @classmethod
    def from_path(cls, path: ActionPath, is_local: bool) -> Self:
        """The difference between the ends of `path`. `is_local` allows local sweeps."""
        lattice, actions = path.lattice, (path.start, path.end)
        coefficients = [{length: a.beta * c for c, length in a.loops} for a in actions]
        first, last = (
            each[1] * action.build_plaquette_weights()
            for each, action in zip(coefficients, actions, strict=True)
        )
        slab_count, axis = path.segments
        slab_indices = np.indices(lattice, sparse=True)[axis] * slab_count // lattice[axis]
        segment_indices = -slab_indices % slab_count
        plaquette_values = np.stack(np.broadcast_arrays(first, last - first, segment_indices))
        rectangles = [each.get(2, 0.0) for each in coefficients]
        lengths = sorted(coefficients[0].keys() | coefficients[1].keys())
        constants = [action.beta * sum(action.loop_weights.values()) for action in actions]
        distances = _compute_distances((first != last) & (segment_indices == 0))
        layout = Action(path.group, lattice, (LoopTerm(0.0, tuple((1.0, k) for k in lengths)),))
        return cls(
            layout,
            plaquette_values,
            np.array([rectangles[0], rectangles[1] - rectangles[0], 0]),
            (constants[1] - constants[0]) / slab_count - sum(layout.loop_weights.values()),
            slab_count,
            distances.reshape(len(lattice), -1),
            _compute_local_size(distances) if is_local and lengths == [1] else 0,
        )

    @property
    def weight_sum(self) -> float:
        """Σ |change of the coefficient| over all loops."""
        rectangle_sum = 2 * self.layout.plaquette_count * abs(self.rectangle_values[1])
        return float(np.abs(self.plaquette_values[1]).sum() + rectangle_sum)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class InterpolatedCheckerboard:
    """A checkerboard whose colours begin with the links of the local sweeps."""

    checkerboard: Checkerboard
    constant: Array
    segment_count: Array
    local_size: int = field(metadata={"static": True})

    @classmethod
    def from_difference(cls, difference: LoopDifference) -> Self:
        """Build the tables of `difference` on the device."""
        layout = difference.layout
        table = build_neighbour_table(layout, jnp.asarray(difference.distances))
        values = jnp.stack(
            [
                tabulate_plaquette_values(each, table.link_order, len(table.neighbours))
                for each in jnp.asarray(difference.plaquette_values)
            ]
        )
        shape = (*values.shape[:3], len(list_staples(layout)) - 2, values.shape[-1])
        rectangles = jnp.broadcast_to(difference.rectangle_values.reshape(3, 1, 1, 1, 1), shape)
        first, change, segment = jnp.concatenate([values, rectangles], axis=3)
        columns = first.real, first.imag, change.real, change.imag, segment.real
        return cls(
            Checkerboard(layout, table, StapleWeights(jnp.stack(columns, axis=-2))),
            jnp.asarray(difference.constant),
            jnp.asarray(difference.segment_count),
            difference.local_size,
        )

    def run_measured_sweep(
        self,
        state: Array,
        counter: RandomCounter,
        fractions: Array,
        over_relaxation_count: Array | int,
        estimator: InSweepEstimator,
    ) -> tuple[Array, Array]:
        """`state` after one sweep and its local sweeps, and `[dS/dλ and control variates, chain]`.

        `fractions` are the λ `[chain]`. Chain i has completed i mod `segment_count` segments. Its
        action is multiplied by N `counter.coupling`.
        """
        completed_counts = counter.chain_indices.astype(int) % self.segment_count
        positions = jnp.stack([fractions, completed_counts])
        checkerboard = self._select_links(None, positions)
        if self.local_size:
            state, columns = _interleave_local_sweeps(
                checkerboard,
                self._select_links(self.local_size, positions),
                state,
                counter,
                over_relaxation_count,
                estimator,
            )
        else:
            state, columns = checkerboard.run_measured_sweep(
                state, counter, over_relaxation_count, estimator
            )
        return state, columns.at[0].add(self.constant)

    def _select_links(self, size: int | None, positions: Array) -> Checkerboard:
        """The checkerboard of the first `size` links of each colour, for chains at `positions`."""
        table, weights = self.checkerboard.neighbour_table, self.checkerboard.weights
        assert weights
        return Checkerboard(
            self.checkerboard.action,
            table._replace(neighbours=table.neighbours[..., :size]),
            StapleWeights(weights.table[..., :size], positions),
        )


def _interleave_local_sweeps(
    full: Checkerboard,
    local: Checkerboard,
    state: Array,
    counter: RandomCounter,
    over_relaxation_count: Array | int,
    estimator: InSweepEstimator,
) -> tuple[Array, Array]:
    """One sweep of `full`, with measured sweeps of `local` of about equal cost after each pass.

    Local sweeps alone cannot average over the surrounding links, so those must change often.
    """
    full_size, local_size = (each.neighbour_table.neighbours.shape[-1] for each in (full, local))
    pass_count = min(full_size // local_size, _MAX_LOCAL_PASS_COUNT)
    sweep_count = min(full_size // local_size // pass_count, _MAX_LOCAL_SWEEP_COUNT)

    def run_local_sweep(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        sweep_index = counter.sweep_index + _LOCAL_SWEEP_STRIDE * jnp.uint64(1 + index)
        state, columns = local.run_measured_sweep(
            carry[0], counter._replace(sweep_index=sweep_index), pass_count - 1, estimator
        )
        return state, carry[1] + columns

    def run_round(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        # Loops of zero or one iteration select the pass, and update the state in place.
        is_first = (index == 0).astype(int)
        state = full.run_sweeps(carry[0], counter, is_first, 0)
        state = jax.lax.fori_loop(
            is_first, 1, lambda _, state: full.apply_over_relaxation_pass(state), state
        )
        first = index * sweep_count
        return jax.lax.fori_loop(first, first + sweep_count, run_local_sweep, (state, carry[1]))

    round_count = 1 + over_relaxation_count
    sums = jnp.zeros((estimator.column_count, state.shape[-1]))
    state, sums = jax.lax.fori_loop(0, round_count, run_round, (state, sums))
    return state, sums / (round_count * sweep_count)


def _compute_distances(is_changed: np.ndarray) -> np.ndarray:
    """`[μ, x₀, …]`: 0 for the links of the plaquettes `is_changed` `[plane, x₀, …]`, 1 for the
    links that share a plaquette with those, and so on. Distant links get a common value.
    """
    dimension_count = is_changed.ndim - 1
    planes, is_reached = list_planes(dimension_count), list(is_changed)
    distances = np.zeros((dimension_count, *is_changed.shape[1:]), np.int32)
    for _ in range(_MAX_SHELL_COUNT + 2):
        links = np.zeros(distances.shape, bool)
        for (mu, nu), plaquettes in zip(planes, is_reached, strict=True):
            links[mu] |= plaquettes | np.roll(plaquettes, 1, nu)
            links[nu] |= plaquettes | np.roll(plaquettes, 1, mu)
        distances += ~links
        is_reached = [
            links[mu] | np.roll(links[mu], -1, nu) | links[nu] | np.roll(links[nu], -1, mu)
            for mu, nu in planes
        ]
    return distances


def _compute_local_size(distances: np.ndarray) -> int:
    """The most local links in one colour of Wilson's checkerboard; 0 if they are too many."""
    is_odd = np.indices(distances.shape[1:]).sum(axis=0) % 2 == 1
    for shell_count in range(_MAX_SHELL_COUNT, -1, -1):
        is_local = distances <= shell_count
        count = max(int(each[sites].sum()) for each in is_local for sites in (is_odd, ~is_odd))
        size = _LOCAL_SIZE_STEP * math.ceil(count / _LOCAL_SIZE_STEP)
        if size <= _MAX_LOCAL_FRACTION * is_odd.sum():
            return size
    return 0
