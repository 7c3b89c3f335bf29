"""The loss of the split flow.

The weight of a closure is a product of one factor per split, g(left) g(right) / (g(product) q),
with g the density of a product of that many plaquettes. Each factor has mean 1, so the splits are
trained one at a time, at a cost that depends on neither the lattice nor the closure's size.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gauge.compiler import insert_fusion_barrier
from gauge.random_streams import RandomStreams
from lattice_flows.models.closure import build_split_tree
from lattice_flows.models.split_flow import SplitFlow, compute_half_sizes
from lattice_flows.training.gradient import Metrics
from lattice_flows.training.plaquette_products import PlaquetteProducts, ProductDensities

_POOL_SIZE, _MIN_ROW_CAPACITY, _MIN_TABLE_CAPACITY = 1 << 16, 1 << 7, 1 << 20
# Products are drawn from this power of their density, so that rare ones are learned too.
_TEMPERING_EXPONENT = 0.5
_MIN_RELATIVE_DENSITY = 1e-8
# This fraction of the factors is Haar-distributed, to recover modes that the flow misses.
_HAAR_FRACTION = 0.25
_MAX_WEIGHT = 5.0


class ProductPool(NamedTuple):
    """A pool of products to be split. The last axis of each array runs over the pool."""

    angles: Array
    plaquette_counts: Array
    rows: Array
    """The rows of the density table for the left factor, the right factor and the product."""
    metric_weights: Array
    """Averaging with these weights over the pool gives the sum over one closure's splits."""
    gradient_weights: Array
    """The weights in the gradient, geometrically between `metric_weights` and uniform ones."""


class SplitLossInputs(NamedTuple):
    """The products to split, and the tabulated densities of their factors."""

    pool: ProductPool
    product_count: Array | int
    """The length of `pool` without padding. Arrays are padded so that no shape depends on β."""
    densities: ProductDensities


def build_split_inputs(
    products: PlaquetteProducts, closure_size: int, site_count: int, seed: int
) -> SplitLossInputs:
    """Sample products for the splits of a closure, on `site_count` sites and on large lattices."""
    current_sizes, large_lattice_sizes = (
        np.concatenate(build_split_tree(k), axis=1)[1]
        for k in (min(closure_size, site_count), closure_size)
    )
    # Small uneven splits differ most from their neighbours, and other lattices will need them.
    parent_sizes = np.unique(
        np.concatenate([current_sizes, large_lattice_sizes, np.arange(2, min(closure_size, 7) + 1)])
    )
    sizes = np.unique([parent_sizes, *compute_half_sizes(parent_sizes)])
    densities, grid = products.tabulate_densities(sizes), products.grid
    remainders = densities.remainders.reshape(len(sizes), *grid.trace.shape)
    rng = np.random.default_rng(seed)

    pools = []
    for size in parent_sizes:
        rows = np.searchsorted(sizes, [*compute_half_sizes(size), size])
        row = int(rows[2])
        log_density = remainders[row] + densities.effective_betas[row] * grid.trace
        density = np.exp(log_density).ravel()
        tempered = (
            grid.haar_weights.ravel()
            * density**_TEMPERING_EXPONENT
            * (density > _MIN_RELATIVE_DENSITY * density.max())
        )
        nodes = rng.choice(
            len(density), _POOL_SIZE // len(parent_sizes), p=tempered / tempered.sum()
        )
        angles = grid.angles.reshape(len(grid.angles), -1)[:, nodes]
        likelihood = density[nodes] ** (1 - _TEMPERING_EXPONENT)
        gradient_weights = np.sqrt(likelihood)
        split_count = (current_sizes == size).sum()
        pools.append(
            (
                angles + grid.spacing * rng.uniform(-0.5, 0.5, angles.shape),
                np.full(len(nodes), size),
                np.repeat(rows[:, None], len(nodes), axis=1),
                len(parent_sizes) * split_count * likelihood / likelihood.mean(),
                np.sqrt(max(split_count, 1)) * gradient_weights / gradient_weights.mean(),
            )
        )
    columns = [np.concatenate(part, axis=-1) for part in zip(*pools, strict=True)]
    return SplitLossInputs(
        ProductPool._make(_pad_last_axis(column, _POOL_SIZE) for column in columns),
        columns[0].shape[-1],
        densities._replace(
            effective_betas=_pad_last_axis(densities.effective_betas, _MIN_ROW_CAPACITY),
            remainders=_pad_last_axis(densities.remainders, _MIN_TABLE_CAPACITY),
        ),
    )


def _pad_last_axis(values: Array | np.ndarray, min_length: int) -> np.ndarray:
    """Append zeros up to a power of 2 that is at least `min_length`."""
    length = values.shape[-1]
    padding = max(1 << (length - 1).bit_length(), min_length) - length
    return np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, padding)])


def compute_split_loss(
    flow: SplitFlow, inputs: SplitLossInputs, streams: RandomStreams
) -> tuple[Array, Metrics]:
    """Return a surrogate `[stream]` with the gradient of KL(p‖q), and the closure's KL and χ².

    The gradient is the score weighted by p - q, so its variance vanishes at convergence, and it
    needs no derivative of a diagonalisation. This direction of the KL penalises a missed mode.
    """
    group = flow.group
    uniforms = streams.sample_uniform((group.dimension + 2,))
    flow_uniforms, mixture_uniform, pool_indices = (
        uniforms[:-2],
        uniforms[-2],
        (uniforms[-1] * inputs.product_count).astype(int),
    )
    selected = insert_fusion_barrier(
        jax.tree.map(lambda column: column[..., pool_indices], inputs.pool)
    )

    left, _ = jax.lax.stop_gradient(flow).transform_uniforms(
        flow_uniforms, selected.angles, selected.plaquette_counts
    )
    left = insert_fusion_barrier(
        jnp.where(mixture_uniform < _HAAR_FRACTION, group.transform_uniforms(flow_uniforms), left)
    )
    right = group.multiply_elements(
        group.invert_element(left), group.build_diagonal(selected.angles)
    )
    factors, _ = group.diagonalise_element(jnp.concatenate([left, right], axis=-1))
    class_angles = insert_fusion_barrier(jnp.concatenate([factors, selected.angles], axis=-1))
    log_g = inputs.densities.compute_log_density(
        group, selected.rows.ravel(), class_angles
    ).reshape(3, -1)

    log_p, log_q = (
        log_g[0] + log_g[1] - log_g[2],
        flow.compute_log_q(left, selected.angles, selected.plaquette_counts),
    )
    p, q = insert_fusion_barrier((jnp.exp(log_p), jnp.exp(jax.lax.stop_gradient(log_q))))
    sampling_density = (1 - _HAAR_FRACTION) * q + _HAAR_FRACTION
    surrogate = (
        -insert_fusion_barrier(
            selected.gradient_weights * jnp.minimum((p - q) / sampling_density, _MAX_WEIGHT)
        )
        * log_q
    )
    divergences = jnp.stack([p * (log_p - log_q) - p + q, (p - q) ** 2 / q])
    return surrogate, Metrics(*selected.metric_weights * divergences / sampling_density)
