"""The check that a job fits its ranks, memory and disk."""

import socket
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from rich.filesize import decimal

from gauge.heatbath import MAX_STATE_SIZE
from gauge.heatbath.algebra import LINK_REPRESENTATIONS
from lattice_flows.config import Config
from lattice_flows.errors import InputError
from lattice_flows.runtime.devices import start_devices
from lattice_flows.runtime.memory_limits import MemoryLimit, read_memory_limits
from lattice_flows.runtime.progress import log_message
from lattice_flows.runtime.ranks import get_world_ranks
from lattice_flows.sampling.chains.chain_states import ChainSettings, create_chain_mesh
from lattice_flows.sampling.proposals import compute_configuration_bytes, list_column_names
from lattice_flows.sampling.stored_rows import select_stored_steps
from lattice_flows.storage.ensemble import count_stored_rows
from lattice_flows.storage.run_directory import RunDirectory
from lattice_flows.targets.target import Target
from lattice_flows.training.user_model.checks import check_training_inputs

# A model and two checkpoints.
_TRAINING_BYTES = 10_000_000


class ResourceEstimate(NamedTuple):
    """What a job adds to memory and disk."""

    row_count: int
    """The length to which the ensemble is extended."""
    chain_batches: Sequence[tuple[str, ChainSettings]] = ()
    """Each batch of chains, after the config key that sets its chain count."""
    checkpoint_count: int = 2
    """On disk at once, per batch: a checkpoint is deleted only when the next is complete."""
    needs_model: bool = False


def check_resources(
    estimate: ResourceEstimate, config: Config, run_directory: RunDirectory, target: Target
) -> None:
    """Log the required disk space; raise `InputError` if ranks, memory or disk are insufficient.

    A new training also needs a valid model, loss and data, where the user supplies them.
    Call it on rank 0, which has the most chains, after the devices have started.
    """
    required_bytes = 0
    for key, settings in estimate.chain_batches:
        _check_memory(settings, key)
        scalar_bytes = np.dtype(settings.heatbath_config.precision).itemsize
        state_bytes = len(settings) * _count_scalars_per_chain(settings) * scalar_bytes
        required_bytes += estimate.checkpoint_count * state_bytes
    if estimate.needs_model and not run_directory.model.exists():
        required_bytes += _TRAINING_BYTES
        if not run_directory.checkpoints.exists():
            check_training_inputs(config)
    if estimate.row_count:
        start = count_stored_rows(run_directory)
        required_bytes += _compute_ensemble_bytes(config, target, start, estimate.row_count)
    if required_bytes > (free_bytes := run_directory.get_free_bytes()):
        raise InputError(
            f"{run_directory.path} needs {decimal(required_bytes)} of disk space, and "
            f"{decimal(free_bytes)} is free. Free some space, lower sample.count, or raise "
            "sample.save_every in a new run."
        )
    log_message(f"Disk space needed: {decimal(required_bytes)}, of {decimal(free_bytes)} free.")


def _compute_ensemble_bytes(config: Config, target: Target, start: int, stop: int) -> int:
    configuration_count = len(select_stored_steps(start, stop, config.sample.save_every))
    scalar_bytes = 8 * (len(list_column_names(target)) + 1) * max(stop - start, 0)
    return scalar_bytes + configuration_count * (compute_configuration_bytes(target) + 8)


def _check_memory(settings: ChainSettings, key: str) -> None:
    ranks, action = get_world_ranks(), settings.action
    if len(settings) < ranks.size:
        raise InputError(
            f"{key}: {len(settings)} chains cannot occupy {ranks.size} ranks. "
            "Set it to a multiple of the ranks in a new run, or use fewer ranks."
        )
    local_chain_count = -(-len(settings) // ranks.size)
    mesh = create_chain_mesh(local_chain_count, action)
    chains_per_device = -(-local_chain_count // mesh.size)
    device_bytes = settings.kernel.estimate_device_bytes(action, chains_per_device)
    if gpu_statistics := mesh.devices.flat[0].memory_stats():
        demands = [
            (
                device_bytes,
                MemoryLimit(gpu_statistics["bytes_limit"], "this rank's memory on one GPU"),
            )
        ]
    else:
        host_rank_count = sum(
            f" on {socket.gethostname()}:" in line for line in start_devices(ranks)
        )
        demands = [
            (device_bytes * mesh.size * (1 if limit.is_per_process else host_rank_count), limit)
            for limit in read_memory_limits()
        ]
    required_bytes, limit = max(demands, key=lambda demand: demand[0] - demand[1].byte_count)
    if required_bytes > limit.byte_count:
        raise InputError(
            f"{key}: {len(settings)} chains of this lattice need {decimal(required_bytes)} of "
            f"memory, but {limit.description} is {decimal(limit.byte_count)}. "
            f"Request more memory, machines or GPUs, or lower {key} or theory.lattice."
        )
    if chains_per_device * _count_scalars_per_chain(settings) > MAX_STATE_SIZE:
        raise InputError(
            f"{key}: one device cannot index {chains_per_device} chains of this lattice. "
            f"Lower {key} or theory.lattice, or use more machines or GPUs."
        )


def _count_scalars_per_chain(settings: ChainSettings) -> int:
    return 2 * LINK_REPRESENTATIONS[settings.action.group].entry_count * settings.action.link_count
