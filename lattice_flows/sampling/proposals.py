"""Indexed proposals. Each is a function of the seed and its index, so it can be regenerated."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gauge.random_streams import RandomStreams, StreamDomain
from lattice_flows.analysis import components
from lattice_flows.targets.target import Target


def list_column_names(target: Target) -> list[str]:
    """Return the names of the scalars that are recorded for every proposal, in table order."""
    return list(_infer_column_names(jax.tree.structure(target)))


@functools.lru_cache(maxsize=8)
def _infer_column_names(target_structure: Any) -> tuple[str, ...]:
    """Trace the measurement once. Its shapes do not depend on the action's parameters."""
    target = _build_example_target(target_structure)
    shapes = target.infer_output_shape(target.measure_observables)
    return "log_q", "action", *components.list_column_names(shapes)


def _build_example_target(target_structure: Any) -> Target:
    return target_structure.unflatten([0.0] * target_structure.num_leaves)


def stack_columns(values: Mapping[str, Array]) -> Array:
    """Return measured `values` as `[column, batch]`, in the order of their column names."""
    return jnp.vstack([values[name] for name in sorted(values)])


def draw_proposals(model: Any, target: Target, seed: Array, indices: Array) -> tuple[Any, Array]:
    """Return the points at `indices` and their table `[column, proposal]`.

    The columns are those of `list_column_names`, then log u of the acceptance test.
    """
    points, log_q = target.draw_points(model, RandomStreams(seed, StreamDomain.PROPOSAL, indices))
    log_u = jnp.log(RandomStreams(seed, StreamDomain.ACCEPTANCE, indices).sample_uniform())
    action, observables = target.evaluate_points(points)
    columns = (observables[name] for name in sorted(observables))
    return points, jnp.vstack([log_q, action, *columns, log_u])


def compute_table_log_weights(table: np.ndarray) -> np.ndarray:
    """Return log w = -S - log q, `[proposal]`, from a table `[column, proposal]`."""
    return -table[1] - table[0]


def export_points(target: Target, points: Any, seed: Array | int, indices: Array) -> Array:
    """Convert `points` to the stored layout `[row, …]`; `indices` select the random gauges."""
    return target.convert_to_stored(points, RandomStreams(seed, StreamDomain.GAUGE, indices))


def get_stored_row_spec(target: Target) -> jax.ShapeDtypeStruct:
    """Return the shape and dtype of one stored configuration."""
    return _infer_stored_row_spec(jax.tree.structure(target))


@functools.lru_cache(maxsize=8)
def _infer_stored_row_spec(target_structure: Any) -> jax.ShapeDtypeStruct:
    target = _build_example_target(target_structure)
    rows = target.infer_output_shape(
        lambda points: export_points(target, points, 0, jnp.zeros(1, int))
    )
    return jax.ShapeDtypeStruct(rows.shape[1:], rows.dtype)


def compute_configuration_bytes(target: Target) -> int:
    """Return the size in bytes of one stored configuration."""
    row = get_stored_row_spec(target)
    return row.size * row.dtype.itemsize
