"""The heat bath as pure functions, for use inside other compiled code."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from gauge.actions import Action
from gauge.heatbath.algebra import LINK_REPRESENTATIONS
from gauge.heatbath.in_sweep_estimator import InSweepEstimator
from gauge.heatbath.loop_means import measure_loop_means
from gauge.heatbath.neighbour_table import NeighbourTable, build_neighbour_table
from gauge.heatbath.passes import apply_pass
from gauge.heatbath.random_counter import RandomCounter
from gauge.heatbath.staple_weights import StapleWeights, tabulate_plaquette_values
from gauge.lattice import Links


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Checkerboard:
    """The update order for one action's loops. The coupling is in each sweep's `RandomCounter`.

    A state is `[part, link, chain]`, so that adjacent lanes read adjacent memory.
    """

    action: Action
    """With β = 0."""
    neighbour_table: NeighbourTable
    weights: StapleWeights | None = None
    """None for uniform weights, which are constants of the compiled code."""

    @classmethod
    def from_action(cls, action: Action, plaquette_weights: Array | None = None) -> "Checkerboard":
        """The checkerboard for the lattice and the loops of `action`.

        `plaquette_weights` is the result of `build_weight_operand(action)`, which needs the host.
        """
        table, weights = build_neighbour_table(action), None
        if not action.has_uniform_weights:
            if plaquette_weights is None:
                raise ValueError("plaquette_weights is None, and the action's weights differ.")
            values = tabulate_plaquette_values(
                plaquette_weights, table.link_order, len(table.neighbours)
            )
            weights = StapleWeights(jnp.stack([values.real, values.imag], axis=-2))
        return cls(action.replace_beta(0.0), table, weights)

    def pack_links(self, links: Links, dtype: DTypeLike = np.float64) -> Array:
        """The state of `links`, with one chain per configuration."""
        representation, order = (
            LINK_REPRESENTATIONS[self.action.group],
            self.neighbour_table.link_order,
        )
        entries = jnp.stack([representation.from_group(link) for link in links], axis=1)
        entries = entries.reshape(len(entries), len(order), -1)[:, order]
        parts = jnp.stack([entries.real, entries.imag], axis=1)
        return parts.reshape(-1, *entries.shape[1:]).astype(dtype)

    def unpack_links(self, state: Array) -> Links:
        """The links of `state`, in float64."""
        representation, lattice = LINK_REPRESENTATIONS[self.action.group], self.action.lattice
        parts = state[:, self.neighbour_table.inverse_order].astype(float)
        entries = jax.lax.complex(parts[::2], parts[1::2])
        entries = entries.reshape(len(entries), len(lattice), *lattice, -1)
        return tuple(representation.to_group(entries[:, mu]) for mu in range(len(lattice)))

    def measure_loop_means(self, state: Array) -> dict[str, Array]:
        """The mean of Re tr U / N of each loop shape, by name; none if the weights differ."""
        if self.weights:
            return {}
        return measure_loop_means(self.action, state, self.neighbour_table.neighbours)

    def apply_heatbath_pass(self, state: Array, counter: RandomCounter) -> Array:
        """`state` after one heat-bath update of every link."""
        return self._apply_pass(state, counter)[0]

    def apply_over_relaxation_pass(self, state: Array) -> Array:
        """`state` after one over-relaxation of every link."""
        return self._apply_pass(state, None)[0]

    def run_sweeps(
        self,
        state: Array,
        counter: RandomCounter,
        sweep_count: Array | int,
        over_relaxation_count: Array | int,
    ) -> Array:
        """`state` after `sweep_count` sweeps, with indices from `counter.sweep_index`."""

        def run_sweep(offset: Array, state: Array) -> Array:
            state = self.apply_heatbath_pass(
                state, counter._replace(sweep_index=counter.sweep_index + jnp.uint64(offset))
            )
            if isinstance(over_relaxation_count, int) and not over_relaxation_count:
                return state
            return jax.lax.fori_loop(
                0,
                over_relaxation_count,
                lambda _, state: self.apply_over_relaxation_pass(state),
                state,
            )

        return jax.lax.fori_loop(0, sweep_count, run_sweep, state)

    def run_measured_sweep(
        self,
        state: Array,
        counter: RandomCounter,
        over_relaxation_count: Array | int,
        estimator: InSweepEstimator,
    ) -> tuple[Array, Array]:
        """`state` after one sweep, and the columns of `estimator`, averaged over its passes."""

        def over_relax_links(
            _: Array, carry: tuple[Array, list[Array]]
        ) -> tuple[Array, list[Array]]:
            state, sums = self._apply_pass(carry[0], None, estimator)
            return state, jax.tree.map(jnp.add, carry[1], sums)

        initial_carry = self._apply_pass(state, counter, estimator)
        state, sums = jax.lax.fori_loop(0, over_relaxation_count, over_relax_links, initial_carry)
        means = [each / (1 + over_relaxation_count) for each in sums]
        return state, estimator.compute_columns(self.action, means, counter.coupling)

    def _apply_pass(
        self, state: Array, counter: RandomCounter | None, estimator: InSweepEstimator | None = None
    ) -> tuple[Array, list[Array]]:
        neighbours = self.neighbour_table.neighbours
        return apply_pass(self.action, state, neighbours, counter, estimator, self.weights)


def build_weight_operand(action: Action) -> np.ndarray | None:
    """The plaquette weights of `action` on the host, or None if they are uniform."""
    return None if action.has_uniform_weights else action.build_plaquette_weights()
