"""Initialisation of JAX's devices, and sharding of computations across them."""

import contextlib
import functools
import os
import socket
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from gauge import compiler
from lattice_flows.errors import InputError
from lattice_flows.runtime.gpu_assignment import (
    GpuView,
    assign_gpus,
    limit_gpu_memory,
    query_gpu_view,
)
from lattice_flows.runtime.progress import log_message
from lattice_flows.runtime.ranks import Ranks

DEVICE_AXIS = "devices"
"""The mesh axis across which a batch is sharded."""
REPLICATED = PartitionSpec()
_MAX_CPU_DEVICES = 64
_HEARTBEAT_SECONDS = 8


@functools.cache
def start_devices(ranks: Ranks) -> list[str]:
    """Connect `ranks` and initialise JAX's backend. Return one line per rank naming its devices."""
    host, cores = socket.gethostname(), _get_usable_cores()
    cores_by_rank = ranks.gather_values((host, cores))
    host_ranks = {rank: entry for rank, entry in enumerate(cores_by_rank) if entry[0] == host}

    # XLA barely parallelises these small kernels over cores, so each core becomes a device. The
    # device count cannot be changed once the backend is initialised.
    is_count_configured = jax.config.values[
        "jax_num_cpu_devices"
    ] > 0 or "device_count" in os.environ.get("XLA_FLAGS", "")
    local_core_count = len(cores) // sum(entry[1] == cores for entry in host_ranks.values())
    if not is_count_configured:
        with contextlib.suppress(RuntimeError):
            jax.config.update(
                "jax_num_cpu_devices", min(max(local_core_count, 1), _MAX_CPU_DEVICES)
            )

    if ranks.size > 1 and not jax.distributed.is_initialized() and has_gpu_ranks(ranks):
        _connect_ranks(ranks, host, one_host=len(host_ranks) == ranks.size)
    device_names = ", ".join(f"{device.device_kind} {device.id}" for device in jax.local_devices())
    return ranks.gather_values(f"rank {ranks.rank} on {host}: {device_names}")


def require_gpu(ranks: Ranks) -> None:
    """Raise `InputError` on all `ranks` if the default backend of any is the CPU."""
    if "cpu" in ranks.gather_values(jax.default_backend()):
        raise InputError(
            "A GPU is required, but JAX finds none. Install the cuda extra and check the job's "
            "GPU allocation, or pass --device cpu."
        )


def create_local_mesh(max_device_count: int) -> Mesh:
    """Return a 1D mesh of up to `max_device_count` of this rank's devices, and at least one."""
    return Mesh(np.array(jax.local_devices()[: max(max_device_count, 1)]), DEVICE_AXIS)


def has_gpu_ranks(ranks: Ranks) -> bool:
    """Return whether any of `ranks` sees a GPU. All ranks must make the first call together."""
    return any(view.visible_uuids for view in _gather_gpu_views(ranks))


def compile_sharded_function(
    mesh: Mesh,
    function: Callable[..., Any],
    input_specs: Any = REPLICATED,
    output_specs: Any = REPLICATED,
    **options: Any,
) -> Callable[..., Any]:
    """Compile `function` to run on each device of `mesh`, sharded by the given partition specs."""
    # With check_vma, `grad` would itself sum over devices, and an explicit sum would count twice.
    return compiler.compile_function(
        jax.shard_map(
            function, mesh=mesh, in_specs=input_specs, out_specs=output_specs, check_vma=False
        ),
        **options,
    )


def replicate_arrays(tree: Any, mesh: Mesh) -> Any:
    """Copy the host arrays of `tree`, which are equal on all ranks, to every device of `mesh`."""
    sharding = NamedSharding(mesh, REPLICATED)
    return jax.tree.map(
        lambda leaf: jax.make_array_from_process_local_data(sharding, np.asarray(leaf)), tree
    )


def _get_usable_cores() -> frozenset[int]:
    return frozenset(
        os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    )


@functools.cache
def _gather_gpu_views(ranks: Ranks) -> list[GpuView]:
    host, is_cpu_only = socket.gethostname(), jax.config.values["jax_platforms"] == "cpu"
    return ranks.gather_values(GpuView(host) if is_cpu_only else query_gpu_view(host))


def _connect_ranks(ranks: Ranks, host: str, *, one_host: bool) -> None:
    """Select this rank's GPUs, and start `jax.distributed` unless NCCL cannot connect them.

    Only training uses JAX's collectives. Without them every rank computes the whole batch, and the
    model of rank 0 is broadcast by MPI.
    """
    assignment = assign_gpus(_gather_gpu_views(ranks), ranks.rank)
    limit_gpu_memory(assignment.sharing_rank_count)
    if assignment.nccl_obstacle:
        log_message(
            f"NCCL is not used, as {assignment.nccl_obstacle}. Training has the speed of one rank."
        )
        if indices := assignment.device_indices:
            jax.config.update("jax_cuda_visible_devices", ",".join(map(str, indices)))
        return
    address = ranks.run_on_root_rank(_find_free_address, host, one_host=one_host)
    # JAX's pre-emption service would take over SIGTERM.
    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(
        address,
        ranks.size,
        ranks.rank,
        assignment.device_indices,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
    )


def _find_free_address(host: str, *, one_host: bool) -> str:
    address = "127.0.0.1" if one_host else socket.gethostbyname(host)
    if not one_host and address.startswith("127."):
        raise InputError(
            f"The name {host} resolves to {address}, which other nodes cannot reach. "
            "Ask for its cluster address to be listed in /etc/hosts."
        )
    with socket.create_server((address, 0)) as server:
        return f"{address}:{server.getsockname()[1]}"
