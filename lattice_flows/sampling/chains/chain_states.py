"""The states of indexed Markov chains on this rank's devices, and their checkpoints."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding

from gauge.action_paths import ActionPath
from gauge.actions import Action
from gauge.random_streams import StreamDomain
from gauge.term_selection import find_fermion_term
from lattice_flows.config.heatbath import HeatBathConfig
from lattice_flows.config.hmc import HmcConfig
from lattice_flows.errors import LatticeFlowsError
from lattice_flows.runtime.devices import create_local_mesh
from lattice_flows.runtime.ranks import Ranks
from lattice_flows.sampling.chains import programs
from lattice_flows.sampling.chains.difference_kernels import DIFFERENCE_KERNELS
from lattice_flows.sampling.chains.kernels import (
    TRANSITION_KERNELS,
    PathOptions,
    SweepArguments,
    TransitionKernel,
)
from lattice_flows.sampling.chains.start_fields import read_start_fields
from lattice_flows.sampling.chains.step_tuning import StepSizeTuner
from lattice_flows.storage.chain_checkpoints import (
    ChainCheckpoint,
    partition_chains,
    read_chain_checkpoint,
    write_chain_checkpoint,
)

# With fewer chains than this, another core gains little: the solver vectorises over chains.
_MIN_FERMION_CHAINS_PER_CORE = 16
# Link updates between collective calls: a few seconds at most.
_CPU_UPDATES_PER_ITERATION, _GPU_UPDATES_PER_ITERATION = 1 << 24, 1 << 28
# The approximate cost of one step of HMC's integrator, in heat-bath passes.
_PASSES_PER_STEP, _PASSES_PER_FERMION_STEP = 8, 64


@dataclass(frozen=True)
class ChainSettings:
    """Everything that a chain's state depends on, except its index and its sweep count."""

    action: Action
    """Its `beta` is ignored in favour of `betas`, unless the path scales all terms."""
    betas: np.ndarray
    """`[chain]`: the couplings."""
    is_hot_start: np.ndarray
    """`[chain]`: True for a Haar-random start, False for the identity or a start file."""
    kernel_name: str
    heatbath_config: HeatBathConfig
    hmc_config: HmcConfig
    seed: int
    stream_domain: StreamDomain
    path_options: PathOptions = PathOptions()  # noqa: RUF009
    action_path: ActionPath | None = None
    """If set, the chains follow it, `betas` are its fractions, and `action` only sizes the work."""

    def __len__(self) -> int:
        return len(self.betas)

    @cached_property
    def kernel(self) -> TransitionKernel:
        kernel_classes = DIFFERENCE_KERNELS if self.action_path else TRANSITION_KERNELS
        return kernel_classes[self.kernel_name].from_config(self.heatbath_config, self.path_options)

    @property
    def updates_per_sweep(self) -> int:
        return len(self) * self.action.link_count * self.kernel.passes_per_sweep


def create_chain_mesh(chain_count: int, action: Action) -> Mesh:
    """Return the mesh of local devices that share `chain_count` chains of `action`."""
    has_fermions = find_fermion_term(action) is not None
    min_count = _MIN_FERMION_CHAINS_PER_CORE if has_fermions else 1
    return create_local_mesh(chain_count // (min_count if jax.default_backend() == "cpu" else 1))


class ChainStates:
    """Chain states, resumed from `state_directory` if it has a checkpoint. Calls are collective.

    Without a directory, the caller keeps the checkpoints.
    """

    def __init__(self, settings: ChainSettings, ranks: Ranks, state_directory: Path | None) -> None:
        self.settings, self._ranks, self._state_directory = settings, ranks, state_directory
        self.local_indices = partition_chains(len(settings), ranks.rank, ranks.size)
        self._mesh = mesh = create_chain_mesh(len(self.local_indices), settings.action)
        self._chains_per_device = -(-len(self.local_indices) // mesh.size)
        # If the chains do not divide evenly among the devices, duplicates pad the last devices.
        self._chain_indices = np.resize(
            np.array(self.local_indices), mesh.size * self._chains_per_device
        )
        self._operands = settings.kernel.build_operands(
            mesh, settings.action_path or settings.action
        )
        is_cpu = jax.default_backend() == "cpu"
        update_count = _CPU_UPDATES_PER_ITERATION if is_cpu else _GPU_UPDATES_PER_ITERATION
        self._updates_per_iteration = min(ranks.gather_values(update_count)) * ranks.size

        self.tuner = (
            StepSizeTuner(settings.hmc_config, settings.action, len(settings))
            if settings.kernel.has_step_size
            else None
        )
        self.last_tuning_sweep = 0
        """The last sweep index at which the step size may change. A stage sets it."""
        self.sweep_index = 0
        self.stage_state: dict[str, np.ndarray] = {}
        """The stages' serialised state, which is checkpointed with the chain states."""
        self._info: dict[str, np.ndarray] = {}
        """`kernel.get_info` of this rank's chains."""
        if state_directory and (
            checkpoint := read_chain_checkpoint(state_directory, ranks, len(settings))
        ):
            self.restore_checkpoint(checkpoint)
        else:
            self.restart_chains()

    def restart_chains(self, sweep_index: int = 0) -> None:
        """Reset the chains to their initial fields, and continue counting from `sweep_index`."""
        settings, chain_indices, action = self.settings, self._chain_indices, self.settings.action
        stored_links = None
        if path := settings.heatbath_config.start_file:
            stored_links = self._ranks.run_on_all_ranks(
                read_start_fields, path, action.group.name, action.lattice, chain_indices.tolist()
            )
        initialise_state = programs.compile_initialisation(
            self._mesh, settings.kernel, action.group, action.lattice, settings.stream_domain
        )
        chain_arguments = chain_indices, settings.is_hot_start[chain_indices], stored_links
        self._state = initialise_state(self._operands, None, chain_arguments, settings.seed)
        self.sweep_index = sweep_index
        if self.tuner:
            self.tuner.restart_tuning(sweep_index)

    def save_checkpoint(self) -> None:
        """Write the chain states and `stage_state`, replacing the previous checkpoint."""
        assert self._state_directory
        write_chain_checkpoint(self._state_directory, self._ranks, self.create_checkpoint())

    def create_checkpoint(self) -> ChainCheckpoint:
        """Return this rank's chain states, with `stage_state` and the tuner's state."""
        states = np.moveaxis(np.asarray(self._state), -1, 0)[: len(self.local_indices)]
        arrays = self.stage_state | (self.tuner.to_arrays() if self.tuner else {})
        return ChainCheckpoint(self.sweep_index, states, arrays)

    def restore_checkpoint(self, checkpoint: ChainCheckpoint) -> None:
        """Continue from `checkpoint`, a result of `create_checkpoint`."""
        state = np.moveaxis(
            checkpoint.states[self._chain_indices - self.local_indices.start], 0, -1
        )
        self._state = jax.device_put(state, NamedSharding(self._mesh, programs.STATE_PARTITION))
        self.sweep_index, self.stage_state = checkpoint.sweep_count, checkpoint.stage_state
        if self.tuner:
            self.tuner.load_arrays(self.stage_state)

    def _count_iteration_sweeps(self, max_sweep_count: int) -> int:
        """Return how many sweeps may run before the next collective call."""
        update_count = self.settings.updates_per_sweep
        if self.tuner:
            has_fermions = find_fermion_term(self.settings.action) is not None
            passes_per_step = _PASSES_PER_FERMION_STEP if has_fermions else _PASSES_PER_STEP
            update_count *= passes_per_step * self.tuner.integrator_steps[1]
        sweep_count = min(max(self._updates_per_iteration // update_count, 1), max_sweep_count)
        return int(min(sweep_count, self._find_next_tuning_sweep() - self.sweep_index))

    def _find_next_tuning_sweep(self) -> float:
        sweep_index = self.tuner.next_update_sweep if self.tuner else math.inf
        is_allowed = self.sweep_index <= sweep_index <= self.last_tuning_sweep
        return sweep_index if is_allowed else math.inf

    def _tune_step_size(self, couplings: np.ndarray) -> None:
        """Update the step size if that is due at this sweep. `couplings` are `[chain]`."""
        if self.tuner and self.sweep_index == self._find_next_tuning_sweep():
            sums = np.concatenate(self._ranks.gather_values(self._info["acceptance_sum"]))
            self.tuner.update_step_size(sums, couplings)

    def _create_sweep_arguments(
        self, sweep_count: int, over_relaxation_count: int = 0
    ) -> SweepArguments:
        return SweepArguments(
            self.settings.seed,
            self.settings.stream_domain.first_sweep + self.sweep_index,
            sweep_count,
            over_relaxation_count,
            self.tuner.integrator_steps if self.tuner else (),
        )

    def _commit_sweeps(self, sweep_count: int, state: Array, info: dict[str, Array]) -> None:
        """Wait for `state`, the result of `sweep_count` sweeps. A solver failure ends the job."""
        self._state, self.sweep_index = state.block_until_ready(), self.sweep_index + sweep_count
        self._info = {
            name: np.asarray(values)[: len(self.local_indices)] for name, values in info.items()
        }
        self._require_convergence(self._info.get("solver_failure_count", np.empty(0)))

    def _require_convergence(self, has_failed: np.ndarray) -> None:
        """Raise `LatticeFlowsError`, which ends all ranks, if any of this rank's chains failed."""
        if has_failed.any():
            raise LatticeFlowsError(
                "The fermion solver did not converge in chain "
                f"{self.local_indices[has_failed.argmax()]} by trajectory {self.sweep_index}: the "
                "Dirac operator is nearly singular. No later measurement is stored. Lower "
                "theory.fermions.kappa or raise theory.fermions.mass, or use `lattice-flows run`."
            )
