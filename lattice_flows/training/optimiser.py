"""The optimiser: Muon for network matrices, and Adam for all other parameters.

On these small networks Muon reaches Adam's loss in a third of the steps. XLA's compilation time is
proportional to the number of distinct kernels. So matrices of similar shape are zero-padded and
stacked, which does not change their updates, and entries move by index tables, which lets all
leaves of one shape share a kernel.
"""

import math
from collections import defaultdict
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

from gauge.compiler import insert_fusion_barrier
from lattice_flows.manifolds.conditioner import NetworkParam
from lattice_flows.training.serialised_names import serialise_path

_WARM_UP_STEPS = 20
_FINAL_RATE_FRACTION = 0.01
_VECTOR_STACK_NAME = "vector"

_OPTIMISER = optax.chain(
    # The position of each transformation in the chain is part of a checkpoint's array names.
    optax.identity(),
    optax.partition(
        {
            "adam": optax.scale_by_adam(nesterov=True),
            "muon": optax.contrib.scale_by_muon(
                weight_dimension_numbers=lambda stacks: jax.tree.map(
                    lambda _: optax.contrib.MuonDimensionNumbers(1, 2), stacks
                )
            ),
        },
        lambda stacks: {
            stack_name: "adam" if stack_name == _VECTOR_STACK_NAME else "muon"
            for stack_name in stacks
        },
    ),
)


class TrainState(NamedTuple):
    """The state of one training phase after `step` steps."""

    step: Array
    skipped_count: Array
    """The number of steps skipped because their gradient was not finite."""
    parameters: Any
    optimiser_state: optax.OptState


class _Leaf(NamedTuple):
    tree_index: int
    variable: nnx.Param
    flat_indices: np.ndarray
    """Of each entry, in the concatenation of all leaves."""


def initialise_train_state(parameters: Any) -> TrainState:
    """Return the state at step 0. `parameters` is a tree of `nnx.Param`."""
    stacks = _build_stack_indices(parameters)
    optimiser_state = _OPTIMISER.init(
        {name: jnp.zeros(stack.shape) for name, stack in stacks.items()}
    )
    return TrainState(jnp.zeros((), int), jnp.zeros((), int), parameters, optimiser_state)


def compute_learning_rate(peak_rate: Array, step: Array, progress: Array) -> Array:
    """Return `peak_rate` times a linear warm-up in `step` and a cosine decay in `progress`.

    The decay goes from 1 at `progress` = 0 to `_FINAL_RATE_FRACTION` at `progress` = 1.
    """
    decay = optax.cosine_decay_schedule(1.0, decay_steps=1, alpha=_FINAL_RATE_FRACTION)(progress)
    return peak_rate * jnp.minimum((step + 1) / _WARM_UP_STEPS, 1) * decay


def apply_gradient(state: TrainState, gradient: Any, learning_rate: Array) -> TrainState:
    """Take one step with `gradient`, clipped to norm 1. If not finite, only counters change."""
    stack_indices = _build_stack_indices(gradient)
    flat_gradient = jnp.concatenate(
        [leaf.variable.get_value().ravel() for leaf in _list_leaves(gradient)]
    )
    norm = jnp.linalg.norm(flat_gradient)
    is_finite = jnp.isfinite(norm)
    clipped = jnp.where(is_finite, flat_gradient / jnp.maximum(norm, 1), 0)
    padded = insert_fusion_barrier(jnp.pad(clipped, (0, 1)))
    stacks = {name: _gather_entries(padded, indices) for name, indices in stack_indices.items()}
    directions, optimiser_state = _OPTIMISER.update(stacks, state.optimiser_state)

    direction = jnp.concatenate([directions[name].ravel() for name in stack_indices])
    direction = insert_fusion_barrier(jnp.where(is_finite, learning_rate * direction, 0))
    positions = np.argsort(np.concatenate([stack.ravel() for stack in stack_indices.values()]))
    updated_leaves = {}
    for index, variable, indices in _list_leaves(state.parameters):
        row_count, column_count = _get_matrix_shape(variable)
        muon_factor = math.sqrt(max(column_count / row_count, 1))
        update = muon_factor * _gather_entries(direction, positions[indices])
        updated_leaves[index] = variable.get_value() - update.astype(variable.dtype)
    return TrainState(
        state.step + 1,
        state.skipped_count + ~is_finite,
        jax.tree.unflatten(
            jax.tree.structure(state.parameters), map(updated_leaves.get, sorted(updated_leaves))
        ),
        optax.tree.where(is_finite, optimiser_state, state.optimiser_state),
    )


def _list_leaves(tree: Any) -> list[_Leaf]:
    """Return each `nnx.Param` of `tree` in serialised order, which is part of a checkpoint."""
    variables = jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, nnx.Param))
    ordered = sorted(
        (serialise_path(path), index, variable) for index, (path, variable) in enumerate(variables)
    )
    leaves, start = [], 0
    for _, index, variable in ordered:
        indices = np.arange(start, start := start + variable.size)
        leaves.append(_Leaf(index, variable, indices.reshape(variable.shape)))
    return leaves


def _build_stack_indices(tree: Any) -> dict[str, np.ndarray]:
    """Return each stack `[matrix, row, column]` as indices into the concatenated leaves.

    Padding has the index after the last. Adam's entries are 1×1 matrices.
    """
    leaves, blocks_by_stack = _list_leaves(tree), defaultdict(list)
    padding_index = sum(indices.size for _, _, indices in leaves)
    for _, variable, indices in leaves:
        blocks = indices.reshape(-1, *_get_matrix_shape(variable))
        blocks_by_stack[_get_stack_name(variable)].append(blocks)

    def pad_and_concatenate(blocks: list[np.ndarray]) -> np.ndarray:
        row_count, column_count = (max(block.shape[axis] for block in blocks) for axis in (1, 2))
        padded_blocks = [
            np.pad(
                block,
                [(0, 0), (0, row_count - block.shape[1]), (0, column_count - block.shape[2])],
                constant_values=padding_index,
            )
            for block in blocks
        ]
        return np.concatenate(padded_blocks)

    return {name: pad_and_concatenate(blocks) for name, blocks in blocks_by_stack.items()}


def _gather_entries(values: Array, indices: np.ndarray) -> Array:
    return values.at[indices.astype(np.int32)].get(
        mode="promise_in_bounds", wrap_negative_indices=False
    )


def _get_stack_name(variable: nnx.Param) -> str:
    if not isinstance(variable, NetworkParam):
        return _VECTOR_STACK_NAME
    return "x".join(str(1 << (extent - 1).bit_length()) for extent in variable.shape[-2:])


def _get_matrix_shape(variable: nnx.Param) -> tuple[int, ...]:
    return variable.shape[-2:] if isinstance(variable, NetworkParam) else (1, 1)
