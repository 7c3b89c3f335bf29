"""The integration stage of a path between two actions."""

from typing import cast

import numpy as np

from lattice_flows.methods.thermodynamic_integration.stage import IntegrationStage
from lattice_flows.sampling.chains.chain_batch import DifferenceChainBatch
from lattice_flows.sampling.integration_plan import WARM_UP_RELAXATIONS


class DifferenceStage(IntegrationStage):
    """Its nodes are fractions λ. A hot start keeps its λ, and is annealed by a factor of S_λ."""

    def _open_chains(self) -> DifferenceChainBatch:
        job = self._job
        return DifferenceChainBatch(
            self._plan.chain_settings, job.ranks, job.run_directory.path_chains
        )

    def _run_warm_up(self, fractions: np.ndarray) -> None:
        nodes = np.tile(self._state.betas, (len(fractions), 2, 1))
        factors = self._plan.compute_warm_up_factors(fractions)
        cast(DifferenceChainBatch, self._chains).run_sweeps(nodes, WARM_UP_RELAXATIONS, factors)
