"""The transition kernels of a path between two actions.

Their couplings are `[chain, 2]`: the fraction λ, and a factor of the bosonic action that anneals a
hot start. They take an `ActionPath` in place of an action, and run only measured sweeps.
"""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from gauge.actions import Action
from gauge.heatbath.interpolation import InterpolatedCheckerboard, LoopDifference
from gauge.heatbath.neighbour_table import list_staples
from gauge.heatbath.staple_weights import PATH_COLUMN_COUNT
from gauge.lattice import Links
from lattice_flows.sampling.chains.kernels import (
    TABLE_COPIES,
    ChainArguments,
    HeatBathKernel,
    HmcKernel,
    SweepArguments,
    TransitionKernel,
    compile_operand_builder,
    create_counter,
)


@dataclass(frozen=True)
class DifferenceHeatBathKernel(HeatBathKernel):
    """The heat bath between two sums of loops. With control variates it adds local sweeps."""

    def estimate_device_bytes(self, action: Action, chain_count: int) -> int:
        staple_count = action.link_count * (len(action.lattice) - 1) * len(list_staples(action))
        table_bytes = TABLE_COPIES * 8 * PATH_COLUMN_COUNT * staple_count
        return super().estimate_device_bytes(action, chain_count) + table_bytes

    def build_operands(self, mesh: Mesh, action: Any) -> Any:
        difference = LoopDifference.from_path(action, self.estimator.has_control_variates)
        return compile_operand_builder(mesh, InterpolatedCheckerboard.from_difference)(difference)

    def initialise_state(self, operands: Any, links: Links) -> Array:
        return super().initialise_state(operands.checkerboard, links)

    def get_links(self, operands: Any, state: Array) -> Links:
        return super().get_links(operands.checkerboard, state)

    def run_measured_sweep(
        self, operands: Any, state: Array, chains: ChainArguments, sweeps: SweepArguments
    ) -> tuple[Array, Array]:
        fractions, factors = jnp.transpose(chains.couplings)
        return operands.run_measured_sweep(
            state,
            create_counter(operands.checkerboard, chains._replace(couplings=factors), sweeps),
            fractions,
            sweeps.over_relaxation_count,
            self.estimator,
        )


@dataclass(frozen=True)
class DifferenceHmcKernel(HmcKernel):
    """HMC between any two actions."""

    def _build_chain_action(self, operands: Any, couplings: Array) -> Action:
        return operands.interpolate_actions(*couplings.T)

    def _estimate_derivative(
        self, operands: Any, links: Links, couplings: Array
    ) -> tuple[Array, Array]:
        return operands.estimate_derivative(links, couplings[:, 0])


DIFFERENCE_KERNELS: dict[str, type[TransitionKernel]] = {
    "heatbath": DifferenceHeatBathKernel,
    "hmc": DifferenceHmcKernel,
}
"""By the keys of `TRANSITION_KERNELS`."""
