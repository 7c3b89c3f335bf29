"""The compiled functions of a transition kernel, with the chain axis sharded across a mesh.

Each takes the kernel's operands, a state, per-chain arguments `[chain, …]` and shared arguments.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from gauge.compiler import insert_fusion_barrier
from gauge.groups import Group
from gauge.lattice import Links, from_stored
from gauge.random_streams import RandomStreams, StreamDomain
from gauge.term_selection import find_fermion_term, remove_fermions
from lattice_flows.analysis.equilibrium import DETERMINANT_SIGN_NAME
from lattice_flows.runtime.devices import DEVICE_AXIS, REPLICATED, compile_sharded_function
from lattice_flows.sampling.chains.kernels import ChainArguments, SweepArguments, TransitionKernel
from lattice_flows.sampling.proposals import export_points, stack_columns
from lattice_flows.targets.target import GaugeTarget

STATE_PARTITION = PartitionSpec(None, None, DEVICE_AXIS)
CHAIN_PARTITION = PartitionSpec(DEVICE_AXIS)

Program = Callable[..., Any]
_cache_program = functools.lru_cache(maxsize=8)


def compile_chain_program(
    mesh: Mesh, function: Program, output_partition: Any = CHAIN_PARTITION
) -> Program:
    """Compile `function(operands, state, chain_arguments, shared_arguments)` for `mesh`."""
    input_partitions = REPLICATED, STATE_PARTITION, CHAIN_PARTITION, REPLICATED
    return compile_sharded_function(mesh, function, input_partitions, output_partition)


@_cache_program
def compile_initialisation(
    mesh: Mesh,
    kernel: TransitionKernel,
    group: Group,
    lattice: tuple[int, ...],
    stream_domain: StreamDomain,
) -> Program:
    """Compile the initial states: `stored_links` `[chain, …]` unless that is None, and otherwise
    Haar-random links where `is_hot_start` and a cold start elsewhere.
    """

    def initialise_state(operands: Any, _: None, chain_arguments: Any, seed: Array) -> Array:
        chain_indices, is_hot_start, stored_links = chain_arguments
        if stored_links is not None:
            projected_links = tuple(map(group.project_to_group, from_stored(group, stored_links)))
            return kernel.initialise_state(operands, insert_fusion_barrier(projected_links))
        shape = (len(lattice), *lattice)
        streams = RandomStreams(seed, stream_domain, chain_indices)
        uniforms = streams.sample_uniform((group.dimension, *shape))
        cold_links = group.build_identity((*shape, 1))
        if width := kernel.cold_start_width:
            coordinates = width * (2 * uniforms - 1)
            cold_links = group.compute_exponential(group.build_algebra_element(coordinates))
        links = insert_fusion_barrier(
            jnp.where(is_hot_start, group.transform_uniforms(uniforms), cold_links)
        )
        return kernel.initialise_state(operands, tuple(jnp.moveaxis(links, -len(shape) - 1, 0)))

    return compile_chain_program(mesh, initialise_state, STATE_PARTITION)


@_cache_program
def compile_sweep(mesh: Mesh, kernel: TransitionKernel) -> Program:
    """Compile `kernel.run_sweeps`. It returns the state and `kernel.get_info` of it."""

    def run_sweeps(*arguments: Any) -> tuple[Array, dict[str, Array]]:
        state = kernel.run_sweeps(*arguments)
        return state, kernel.get_info(state)

    return compile_chain_program(mesh, run_sweeps, (STATE_PARTITION, CHAIN_PARTITION))


@_cache_program
def compile_measured_sweep(mesh: Mesh, kernel: TransitionKernel) -> Program:
    """Compile sweeps at couplings `[chain, sweep, …]`. They return the state, `kernel.get_info`
    of it and the columns `[sweep, column, chain]` of `kernel.run_measured_sweep`.
    """

    def run_sweeps(
        operands: Any, state: Array, chains: ChainArguments, sweeps: SweepArguments
    ) -> tuple[Array, dict[str, Array], Array]:
        def run_sweep(offset: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            state, columns = kernel.run_measured_sweep(
                operands,
                carry[0],
                chains._replace(couplings=chains.couplings[:, offset]),
                sweeps._replace(sweep_index=sweeps.sweep_index + offset),
            )
            return state, jax.lax.dynamic_update_index_in_dim(carry[1], columns, offset, 0)

        chain_count, max_sweep_count = chains.couplings.shape[:2]
        table = jnp.zeros((max_sweep_count, kernel.column_count, chain_count))
        state, table = jax.lax.fori_loop(0, sweeps.sweep_count, run_sweep, (state, table))
        return state, kernel.get_info(state), table

    output_partitions = STATE_PARTITION, CHAIN_PARTITION, STATE_PARTITION
    return compile_chain_program(mesh, run_sweeps, output_partitions)


def measure_chains(target: GaugeTarget, measures_sign: bool, links: Links) -> dict[str, Array]:
    """Return the observables of `target`, and the columns that only chains need.

    Those are `action` without the fermions' term, unless it follows from the loops' means, and
    with `measures_sign` the sign of one flavour's determinant.
    """
    values, action = target.measure_observables(links), remove_fermions(target.theory)
    if not action.is_loop_sum:
        values["action"] = action(links)
    if measures_sign and (term := find_fermion_term(target.theory)):
        phase = term.compute_log_determinant(action.group, links).imag
        values[DETERMINANT_SIGN_NAME] = jnp.sign(jnp.cos(phase))
    return values


@_cache_program
def compile_measurement(
    mesh: Mesh, kernel: TransitionKernel, target_structure: Any, measures_sign: bool
) -> Program:
    """Compile `measure_chains` for targets with `target_structure`; it gives `[column, chain]`."""

    def measure_state(operands: Any, state: Array, _: None, target: GaugeTarget) -> Array:
        links = _get_links(kernel, operands, state)
        values = measure_chains(target, measures_sign, links)
        # XLA deletes the computation of a value that is replaced.
        means = kernel.measure_loop_means(operands, state)
        return stack_columns({name: means.get(name, value) for name, value in values.items()})

    return compile_chain_program(mesh, measure_state, PartitionSpec(None, DEVICE_AXIS))


@_cache_program
def compile_link_export(mesh: Mesh, kernel: TransitionKernel, target_structure: Any) -> Program:
    """Compile the conversion of the chains at `local_indices` of each device to the stored layout.

    `rows` are their ensemble rows, which select the random gauges.
    """

    def export_links(
        operands: Any, state: Array, chain_arguments: Any, shared_arguments: Any
    ) -> Array:
        (local_indices, rows), (target, seed) = chain_arguments, shared_arguments
        links = _get_links(kernel, operands, insert_fusion_barrier(state[..., local_indices]))
        return export_points(target, links, seed, rows)

    return compile_chain_program(mesh, export_links)


def _get_links(kernel: TransitionKernel, operands: Any, state: Array) -> Links:
    return insert_fusion_barrier(kernel.get_links(operands, state))
