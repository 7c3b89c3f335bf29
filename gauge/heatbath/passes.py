"""Dispatch between the implementations of a pass, and verification of CUDA kernels on the GPU."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gauge import compiler
from gauge.actions import Action, LoopTerm
from gauge.cuda.verification import can_launch_kernels, compare_with_cpu
from gauge.heatbath import accelerator_pass, cpu_pass
from gauge.heatbath.algebra import Complex
from gauge.heatbath.link_thread import LinkEstimator, LinkThread, PassKind
from gauge.heatbath.neighbour_table import build_neighbour_table, count_colours_per_direction
from gauge.heatbath.random_counter import RandomCounter
from gauge.heatbath.staple_weights import PATH_COLUMN_COUNT, StapleWeights
from gauge.heatbath.update import LinkUpdate

_TEST_COUPLINGS = 0.1, 1.0, 4.0
# Rounding can change one accept/reject decision. A faulty kernel differs for every seed.
_TEST_SEED_COUNT = 3

type PassFunction = Callable[..., tuple[Array, Array]]


def apply_pass(
    action: Action,
    state: Array,
    neighbours: Array,
    counter: RandomCounter | None,
    estimator: LinkEstimator | None = None,
    weights: StapleWeights | None = None,
) -> tuple[Array, list[Array]]:
    """One heat-bath pass over `state` `[part, link, chain]`; over-relaxation if `counter` is None.

    It also returns the measurements of `estimator`, each summed over links: `[chain]`. If
    `neighbours` has only the first links of each colour, then only those are updated. Only the
    static structure of `action` is read; non-uniform weights must be in `weights`.
    """
    thread = LinkThread(
        LinkUpdate.from_action(action),
        state.dtype,
        PassKind.OVER_RELAXATION if counter is None else PassKind.HEAT_BATH,
        estimator,
        weights.table.shape[-2] if weights else 0,
    )
    return run_thread_pass(action, thread, state, neighbours, counter, weights)


def run_thread_pass(
    action: Action,
    thread: LinkThread,
    state: Array,
    neighbours: Array,
    counter: RandomCounter | None = None,
    weights: StapleWeights | None = None,
) -> tuple[Array, list[Array]]:
    """`apply_pass` for any `thread` of `action`, in the platform's fastest implementation."""
    implementation: PassFunction = _apply_portable_pass
    if can_launch_kernels():
        smallest_lattice = (count_colours_per_direction(action),) * len(action.lattice)
        verify_kernel(Action(action.group, smallest_lattice, (LoopTerm(0, action.loops),)), thread)
        implementation = accelerator_pass.apply_pass
    state, sums = _run_pass(implementation, thread, state, neighbours, counter, weights)
    return state, list(sums)


@functools.cache
def verify_kernel(action: Action, thread: LinkThread) -> float:
    """Compare one pass on the lattice of `action` with the CPU's, and return the difference.

    It raises `KernelMismatchError` if that exceeds rounding.
    A kernel's source depends on neither the lattice nor β, so this tests the code that a job will
    run. Pass an `action` with β = 0, so that the cache is keyed on its structure.
    """

    def run_test_passes(implementation: PassFunction, inputs: list[Any]) -> np.ndarray:
        compiled = compiler.compile_function(functools.partial(_run_pass, implementation, thread))
        results = jax.device_get([compiled(*arguments) for arguments in inputs])
        return np.array([np.append(state, sums / action.link_count) for state, sums in results])

    return compare_with_cpu(
        f"{thread.kind.value} kernel for {action.group.name}",
        thread.dtype,
        functools.partial(_sample_test_inputs, action, thread),
        run_test_passes,
        (accelerator_pass.apply_pass, _apply_portable_pass),
    )


def _apply_portable_pass(*arguments: Any) -> tuple[Array, Array]:
    if compiler.get_platform() == "cpu":
        return cpu_pass.apply_pass(*arguments)
    return functools.partial(accelerator_pass.apply_pass, uses_cuda=False)(*arguments)


def _run_pass(
    implementation: PassFunction,
    thread: LinkThread,
    state: Array,
    neighbours: Array,
    counter: RandomCounter | None,
    weights: StapleWeights | None,
) -> tuple[Array, Array]:
    inputs = thread.build_inputs(state, neighbours, counter, weights)
    return implementation(thread, state, inputs, (len(neighbours), neighbours.shape[-1]))


def _sample_test_inputs(action: Action, thread: LinkThread) -> list[Any]:
    """`(state, neighbours, counter, weights)` on the host, for each seed.

    The links are near the identity, where a pass amplifies rounding errors least.
    """
    representation, chain_count = thread.update.representation, len(_TEST_COUPLINGS)

    @compiler.compile_function
    def build_inputs(noise: Array, seed: Array) -> tuple[Array, Array, RandomCounter]:
        identity = representation.from_group(action.group.build_identity((1, 1)))
        link = representation.project_to_group(
            tuple(map(Complex, identity.real + noise[0], noise[1]))
        )
        betas = action.group.colour_count * np.array(_TEST_COUPLINGS)
        # The seed and the sweep use both halves of their 64 bits.
        counter = RandomCounter.from_beta(
            action.group, betas, seed, 5 << 48 | 3, 7 + np.arange(chain_count)
        )
        state = jnp.stack(jax.tree.leaves(link)).astype(thread.dtype)
        return state, build_neighbour_table(action).neighbours, counter

    shape = _TEST_SEED_COUNT, 2, representation.entry_count, action.link_count, chain_count
    rng, inputs = np.random.default_rng(0), []
    for seed, noise in enumerate(rng.normal(0, 0.2, shape)):
        state, neighbours, counter = jax.device_get(build_inputs(noise, 9 << 40 | seed))
        weights = None
        if thread.weight_column_count:
            # This also tests a pass over only the first links of each colour.
            neighbours = neighbours[..., :-1]
            row_shape = *neighbours.shape[:2], len(thread.update.staples)
            weights = _sample_test_weights(
                rng, (*row_shape, thread.weight_column_count, neighbours.shape[-1])
            )
        is_random = thread.kind is PassKind.HEAT_BATH
        inputs.append((state, neighbours, counter if is_random else None, weights))
    return inputs


def _sample_test_weights(rng: np.random.Generator, shape: tuple[int, ...]) -> StapleWeights:
    """Weights near 1 in a table of `shape`, on the host; on a path, in three segments."""
    table, chain_count = rng.normal(0, 0.2, shape), len(_TEST_COUPLINGS)
    table[..., 0, :] += 1
    positions = None
    if shape[-2] == PATH_COLUMN_COUNT:
        table[..., -1, :] = rng.integers(3, size=(*shape[:-2], shape[-1]))
        positions = np.array([rng.random(chain_count), np.arange(chain_count)])
    return StapleWeights(table, positions)  # type: ignore[arg-type]
