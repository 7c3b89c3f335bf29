"""The closure: the last plaquettes of a lattice, whose product is constrained to a known element.

They are represented as a bridge, as in a Brownian bridge: entry i is the product of plaquettes i
and later, so the first entry is the known element and the last is 1. Recursive bisection samples
the entries between. Padding steps are skipped by conditionals, since a loop of traced length would
have no reverse-mode derivative.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from gauge import compiler
from gauge.groups import Group
from lattice_flows.manifolds.quantiles import DerivedTable
from lattice_flows.models.split_flow import SplitFlow, compute_half_sizes

_MIN_CAPACITY = 32
_IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


class SplitSchedule(NamedTuple):
    """The bisection of a closure of `size` plaquettes, where `size` may be traced."""

    size: Array | int
    max_size: int
    steps: Array | np.ndarray
    """`[step, 3, width]`: each split's first index, its size, and 1, or 0 if it is padding.

    Only a traced array has steps that consist of padding.
    """


class Closure(nnx.Module):
    """The `size` of a closure, as an argument of compiled programs, since it depends on β.

    On a CPU, all sizes above 1 with the same `compute_capacity` share their programs. On a GPU the
    size is a constant, because each conditional that skips a padding step would wait for the host.
    """

    def __init__(self, size: int) -> None:
        self._min_size = self._max_size = size
        if size > 1 and compiler.get_platform() == "cpu":
            capacity = compute_capacity(size)
            self._min_size = capacity // 2 if capacity > _MIN_CAPACITY else 2
            self._max_size = capacity - 1
        self.size = DerivedTable(np.array(size))
        self._steps = DerivedTable(_build_split_steps(size))

    def select_schedule(self, site_count: int) -> SplitSchedule:
        """Return the schedule of min(`size`, `site_count`) plaquettes."""
        max_size = min(self._max_size, site_count)
        largest_steps = _build_split_steps(max_size)
        if max_size <= self._min_size:
            return SplitSchedule(max_size, max_size, largest_steps[largest_steps[:, 2, 0] == 1])
        size, steps = self.size.get_value(), jnp.asarray(self._steps.get_value())
        if max_size < self._max_size:
            steps = jnp.where(size < max_size, steps, largest_steps)
        return SplitSchedule(jnp.minimum(size, max_size), max_size, steps)


def compute_capacity(plaquette_count: int) -> int:
    """Return the least power of 2 above `plaquette_count`, and at least `_MIN_CAPACITY`."""
    return max(1 << plaquette_count.bit_length(), _MIN_CAPACITY)


def build_split_tree(plaquette_count: int) -> list[np.ndarray]:
    """Return, per bisection level, the first index and size `[2, n]` of each product to split."""
    levels, nodes = [], np.array([[0], [plaquette_count]])
    while (nodes := nodes[:, nodes[1] > 1]).size:
        levels.append(nodes)
        start, (left, right) = nodes[0], compute_half_sizes(nodes[1])
        nodes = np.concatenate([[start, left], [start + left, right]], axis=1)
    return levels


def sample_bridge(
    flow: SplitFlow,
    schedule: SplitSchedule,
    sample_uniforms: Callable[[Array], Array],
    total: Array,
) -> tuple[Array, Array]:
    """Return a bridge `[max_size + 1, *element, batch]`, padded with 1, and its log q `[batch]`.

    `total` `[*element, batch]` is its first entry. `sample_uniforms` maps the indices `[width]` of
    entries to their uniform variates `[dimension, width, batch]`.
    """
    group, zeros = flow.group, jnp.zeros(total.shape[-1])
    identities = jnp.broadcast_to(
        group.build_identity(zeros.shape), (schedule.max_size, *total.shape)
    )
    initial_state = jnp.concatenate([total[None], identities]), zeros
    if schedule.max_size == 1:
        return initial_state

    def sample_entries(splits: Array, first: Array, last: Array) -> tuple[Array, Array]:
        start, size, mask = splits
        angles, frame = group.diagonalise_element(_divide_elements(group, first, last))
        uniforms = sample_uniforms(start + compute_half_sizes(size)[0])
        left, log_density = flow.transform_uniforms(uniforms, angles, size[:, None])
        entries = group.multiply_elements(
            group.invert_element(group.conjugate_element(left, frame)), first
        )
        return entries, (mask[:, None] * log_density).sum(axis=0)

    def run_step(state: tuple[Array, Array], splits: Array) -> tuple[tuple[Array, Array], None]:
        (bridge, log_q), (start, size, mask) = state, splits
        ends = get_entries(bridge, start), get_entries(bridge, start + size)
        if isinstance(schedule.steps, np.ndarray):
            entries, step_log_q = sample_entries(splits, *ends)
        else:
            # A padding step has start = size = 0, so it copies the first entry onto itself.
            entries, step_log_q = jax.lax.cond(
                mask[0], sample_entries, lambda _, first, __: (first, zeros), splits, *ends
            )
        middle = start + compute_half_sizes(size)[0]
        bridge = bridge.at[middle].set(jnp.moveaxis(entries, -2, 0), **_IN_BOUNDS)
        return (bridge, log_q + step_log_q), None

    return jax.lax.scan(run_step, initial_state, jnp.asarray(schedule.steps))[0]


def compute_bridge_log_q(flow: SplitFlow, schedule: SplitSchedule, bridge: Array) -> Array:
    """Return log q `[batch]` of the last `schedule.size` + 1 entries of `bridge`, given the first.

    `bridge` is `[max_size + 1, *element, batch]`.
    """
    group, zeros = flow.group, jnp.zeros(bridge.shape[-1])
    if schedule.max_size == 1:
        return zeros

    def evaluate_splits(splits: Array) -> Array:
        start, size, mask = splits
        start += schedule.max_size - schedule.size
        first, middle, last = (
            get_entries(bridge, start + offset) for offset in (0, compute_half_sizes(size)[0], size)
        )
        angles, frame = group.diagonalise_element(_divide_elements(group, first, last))
        left = group.conjugate_element(
            _divide_elements(group, first, middle), group.invert_element(frame)
        )
        return (mask[:, None] * flow.compute_log_q(left, angles, size[:, None])).sum(axis=0)

    if isinstance(schedule.steps, np.ndarray):
        splits = np.concatenate(schedule.steps, axis=1)
        return evaluate_splits(jnp.asarray(splits[:, splits[2] == 1]))
    return jax.lax.map(
        lambda splits: jax.lax.cond(splits[2, 0], evaluate_splits, lambda _: zeros, splits),
        schedule.steps,
    ).sum(axis=0)


def get_entries(bridge: Array, indices: Array) -> Array:
    """Return the entries of `bridge` at `indices` `[...]`, as `[*element, ..., batch]`."""
    axes = np.arange(indices.ndim)
    return jnp.moveaxis(
        bridge.at[indices].get(**_IN_BOUNDS), axes.tolist(), (axes - indices.ndim - 1).tolist()
    )


def _divide_elements(group: Group, left: Array, right: Array) -> Array:
    return group.multiply_elements(left, group.invert_element(right))


def _build_split_steps(plaquette_count: int) -> np.ndarray:
    """Return `SplitSchedule.steps`, whose shape depends only on `compute_capacity`.

    The width is fixed so that one step is compiled. Short steps are padded with repeated splits.
    """
    width = compute_capacity(plaquette_count) // _MIN_CAPACITY
    steps, step_count = np.zeros((_MIN_CAPACITY + width.bit_length(), 3, width), int), 0
    for nodes in build_split_tree(plaquette_count):
        slots = np.arange(-(-nodes.shape[1] // width) * width)
        padded = np.vstack([nodes[:, slots.clip(max=nodes.shape[1] - 1)], slots < nodes.shape[1]])
        level_steps = np.split(padded, len(slots) // width, axis=1)
        steps[step_count : step_count + len(level_steps)] = level_steps
        step_count += len(level_steps)
    return steps
