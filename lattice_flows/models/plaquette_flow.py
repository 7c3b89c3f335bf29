"""The flow of 2D link fields, through their plaquettes.

In the gauge U₀(x, y) = 1 for x < L₀ - 1 and U₁(0, y) = 1 for y < L₁ - 1, the other links are
V - 1 plaquettes and the holonomies A = U₀(L₀ - 1, 0) and B = U₁(0, L₁ - 1), with unit Jacobian.
Taken row by row, with x descending, all V plaquettes multiply to A B A† B†. The last few in that
order are the closure; the rest, the bulk, are independent.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from gauge.groups import Group
from gauge.lattice import (
    Links,
    apply_gauge_transformation,
    compute_cumulative_products,
    compute_plaquette_field,
)
from gauge.random_streams import RandomStreams
from lattice_flows.manifolds.kinds import FlowConfig
from lattice_flows.models.class_flow import ClassFlow
from lattice_flows.models.closure import Closure, compute_bridge_log_q, get_entries, sample_bridge
from lattice_flows.models.split_flow import SplitFlow


class PlaquetteFlow(nnx.Module):
    """A gauge-invariant density on the links of any 2D lattice. It needs `jax_enable_x64`.

    The last `closure_size` plaquettes follow the `SplitFlow`, and the others the `ClassFlow`.
    """

    def __init__(
        self, group: Group, closure_size: int, flow_config: FlowConfig, seed: int = 0
    ) -> None:
        self.group, self._closure = group, Closure(closure_size)
        self.bulk = ClassFlow(group, flow_config)
        self.split = SplitFlow(group, closure_size, flow_config, np.random.default_rng(seed))

    @property
    def closure_size(self) -> int:
        """Not available inside a compiled function, where the size is traced."""
        return int(self._closure.size.get_value())

    def sample_links(
        self, streams: RandomStreams, lattice: tuple[int, ...], twist_angle: Array | None = None
    ) -> tuple[Links, Array]:
        """Return one field per stream, in the axial gauge, and its log q `[configuration]`.

        q has the plaquette at (L₀ - 1, L₁ - 1), which enters no link, times exp(i `twist_angle`).
        """
        group, (length, height) = self.group, lattice
        schedule = self._closure.select_schedule(length * height)
        bulk_size = length * height - schedule.size
        partial_products, log_q = self._sample_bulk(streams, lattice, bulk_size)

        def sample_uniforms(columns: Array) -> Array:
            """Select from `[dimension, size + 1]`: two holonomies, then the bridge's entries."""
            column_count = schedule.size + 1
            indices = column_count * jnp.arange(group.dimension)[:, None] + columns
            return streams.select_uniforms(indices, group.dimension * column_count, branch=length)

        uniforms = sample_uniforms(jnp.arange(2))
        a, b = group.transform_uniforms(uniforms[:, 0]), group.transform_uniforms(uniforms[:, 1])
        bulk_product = compute_cumulative_products(group, partial_products[..., -1, :, :], axis=-2)[
            ..., -1, :
        ]
        total = group.compute_product(
            group.invert_element(bulk_product),
            a,
            b,
            group.invert_element(group.multiply_elements(b, a)),
        )
        if twist_angle is not None:
            total = group.multiply_by_phase(total, twist_angle)
        bridge, closure_log_q = sample_bridge(
            self.split, schedule, lambda entries: sample_uniforms(entries + 1), total
        )

        # Closure plaquettes have the lowest x of their row, so they multiply it from the right.
        first_row = (length * height - schedule.max_size) // length
        row_ends = length * jnp.arange(first_row + 1, height + 1) - bulk_size
        bridge_entries = get_entries(
            bridge, jnp.maximum(row_ends - jnp.arange(length + 1)[:, None], 0)
        )
        closure_rows = group.compute_product(
            partial_products[..., first_row:, :],
            bridge_entries,
            group.invert_element(bridge_entries[..., :1, :, :]),
        )
        # Avoid `.at[]`: over the whole array it makes an empty index, which crashes JAX 0.11.
        partial_products = jax.lax.dynamic_update_slice_in_dim(
            partial_products, closure_rows, first_row, -2
        )

        rows_below = compute_cumulative_products(group, partial_products[..., -1, :-1, :], axis=-2)
        boundary_links = group.multiply_elements(group.invert_element(rows_below), a[..., None, :])
        x_links = jnp.concatenate(
            [
                group.build_identity((length - 1, height, len(streams.stream_indices))),
                boundary_links[..., None, :, :],
            ],
            -3,
        )
        top_links = group.multiply_elements(closure_rows[..., -1, :], b[..., None, :])
        y_links = partial_products.at[..., -1, :].set(top_links)[..., :-1, :, :]
        return (x_links, y_links), log_q + closure_log_q

    def compute_log_q(self, links: Links, twist_angle: Array | None = None) -> Array:
        """Return log q `[configuration]` of `links` in any gauge; `twist_angle` as for sampling."""
        group = self.group
        plaquettes = compute_plaquette_field(group, _fix_axial_gauge(group, links), 0, 1)
        if twist_angle is not None:
            twisted = group.multiply_by_phase(plaquettes[..., -1, -1, :], twist_angle)
            plaquettes = plaquettes.at[..., -1, -1, :].set(twisted)
        ordered = jnp.swapaxes(plaquettes[..., ::-1, :, :], -3, -2)
        ordered = ordered.reshape(*ordered.shape[:-3], -1, ordered.shape[-1])
        site_count = ordered.shape[-2]
        schedule = self._closure.select_schedule(site_count)
        last_plaquettes = ordered[..., site_count - schedule.max_size :, :]
        reverse_products = compute_cumulative_products(
            group, group.invert_element(last_plaquettes[..., ::-1, :]), axis=-2
        )
        bridge = jnp.moveaxis(group.invert_element(reverse_products[..., ::-1, :]), -2, 0)
        in_bulk = jnp.arange(site_count)[:, None] < site_count - schedule.size
        bulk_log_q = jnp.where(in_bulk, self.bulk.compute_log_q(ordered), 0).sum(axis=0)
        return compute_bridge_log_q(self.split, schedule, bridge) + bulk_log_q

    def _sample_bulk(
        self, streams: RandomStreams, lattice: tuple[int, ...], bulk_size: Array | int
    ) -> tuple[Array, Array]:
        """Return the products P(x - 1, y) ⋯ P(0, y) for x up to L₀, and the bulk's log q.

        Closure plaquettes are set to 1. Sampling one column at a time keeps the working set in the
        cache.
        """
        group, (length, height) = self.group, lattice
        identity = group.build_identity((height, len(streams.stream_indices)))

        def add_column(x: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            partial_products, product, log_q = state
            plaquettes, log_density = self.bulk.transform_uniforms(
                streams.sample_uniform((group.dimension, height), branch=x)
            )
            in_bulk = length * jnp.arange(1, height + 1)[:, None] - 1 - x < bulk_size
            product = group.multiply_elements(jnp.where(in_bulk, plaquettes, identity), product)
            partial_products = jax.lax.dynamic_update_index_in_dim(
                partial_products, product, x + 1, -3
            )
            return partial_products, product, log_q + jnp.where(in_bulk, log_density, 0)

        initial_state = (
            group.build_identity((length + 1, height, len(streams.stream_indices))),
            identity,
            jnp.zeros((height, len(streams.stream_indices))),
        )
        partial_products, _, log_q = jax.lax.fori_loop(0, length, add_column, initial_state)
        return partial_products, log_q.sum(axis=0)


def _fix_axial_gauge(group: Group, links: Links) -> Links:
    y_products = compute_cumulative_products(group, links[1][..., :1, :-1, :], axis=-2)
    x_products = compute_cumulative_products(group, links[0][..., :-1, :, :], axis=-3)
    return apply_gauge_transformation(group, links, group.multiply_elements(y_products, x_products))
