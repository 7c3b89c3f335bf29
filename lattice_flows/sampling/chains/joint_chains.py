"""Chains on several lattices that an integration drives as one batch."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from lattice_flows.runtime.ranks import Ranks
from lattice_flows.sampling.chains.chain_batch import InSweepChainBatch
from lattice_flows.sampling.chains.chain_states import ChainSettings
from lattice_flows.storage.chain_checkpoints import (
    ChainCheckpoint,
    read_chain_checkpoint,
    write_chain_checkpoint,
)

_FACTORS_KEY, _SWEEP_INDICES_KEY = "sweep_factors", "sweep_indices"


class JointChains:
    """`InSweepChains` made of one batch for each of `settings`, which have equal chain counts.

    One checkpoint holds all batches, so they cannot resume from different sweeps.
    """

    def __init__(
        self, settings: Mapping[str, ChainSettings], ranks: Ranks, state_directory: Path
    ) -> None:
        self._ranks, self._state_directory = ranks, state_directory
        self._batches = {
            name: InSweepChainBatch(each, ranks, None) for name, each in settings.items()
        }
        self.sweep_factors = np.ones(len(settings), int)
        """`[batch]`: the sweeps that it makes in each joint sweep, whose columns are their mean."""
        self.sweep_index = self.last_tuning_sweep = 0
        self.stage_state: dict[str, np.ndarray] = {}
        (chain_count,) = set(map(len, settings.values()))
        if checkpoint := read_chain_checkpoint(state_directory, ranks, chain_count):
            self._restore_checkpoint(checkpoint)

    @property
    def column_count(self) -> int:
        return sum(batch.column_count for batch in self._batches.values())

    @property
    def max_sweep_count(self) -> int:
        counts = [batch.max_sweep_count for batch in self._batches.values()] // self.sweep_factors
        return max(int(counts.min()), 1)

    def run_sweeps(self, betas: np.ndarray, over_relaxation_count: int) -> np.ndarray:
        """As `InSweepChainBatch.run_sweeps`, with the batches' columns concatenated."""
        columns = []
        for batch, factor in zip(self._batches.values(), self.sweep_factors.tolist(), strict=True):
            tuning_count = self.last_tuning_sweep - self.sweep_index
            batch.last_tuning_sweep = batch.sweep_index + factor * tuning_count
            remaining_betas, tables = np.repeat(betas, factor, axis=0), []
            while len(remaining_betas):
                next_betas, remaining_betas = np.split(remaining_betas, [batch.max_sweep_count])
                tables.append(batch.run_sweeps(next_betas, over_relaxation_count))
            table = np.concatenate(tables)
            columns.append(table.reshape(len(betas), factor, *table.shape[1:]).mean(axis=1))
        self.sweep_index += len(betas)
        return np.concatenate(columns, axis=-1)

    def restart_chains(self, sweep_index: int = 0) -> None:
        """Reset all chains, and count joint sweeps from `sweep_index`."""
        self.sweep_index = sweep_index
        for batch in self._batches.values():
            batch.restart_chains(batch.sweep_index)

    def save_checkpoint(self) -> None:
        """Write the states of all batches and `stage_state`, replacing the previous checkpoint."""
        checkpoints = {name: batch.create_checkpoint() for name, batch in self._batches.items()}
        arrays = self.stage_state | {
            _FACTORS_KEY: self.sweep_factors,
            _SWEEP_INDICES_KEY: np.array([each.sweep_count for each in checkpoints.values()]),
        }
        for name, each in checkpoints.items():
            arrays |= {f"{name}.{key}": values for key, values in each.stage_state.items()}
        states = [each.states.reshape(len(each.states), -1) for each in checkpoints.values()]
        checkpoint = ChainCheckpoint(self.sweep_index, np.concatenate(states, axis=1), arrays)
        write_chain_checkpoint(self._state_directory, self._ranks, checkpoint)

    def _restore_checkpoint(self, checkpoint: ChainCheckpoint) -> None:
        self.sweep_index, remaining_states, self.stage_state = checkpoint
        self.sweep_factors = self.stage_state[_FACTORS_KEY]
        sweep_indices = self.stage_state[_SWEEP_INDICES_KEY].tolist()
        for (name, batch), sweep_index in zip(self._batches.items(), sweep_indices, strict=True):
            initial_states = batch.create_checkpoint().states
            states, remaining_states = np.split(remaining_states, [initial_states[0].size], axis=1)
            arrays = {
                key.removeprefix(f"{name}."): values
                for key, values in self.stage_state.items()
                if key.startswith(f"{name}.")
            }
            batch.restore_checkpoint(
                ChainCheckpoint(sweep_index, states.reshape(initial_states.shape), arrays)
            )
