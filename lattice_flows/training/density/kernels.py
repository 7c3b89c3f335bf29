"""Adaptive kernel estimates of several widths, mixed with a flow by their validation likelihood.

They resolve structure at the spacing of the points, which a flow cannot learn without overfitting.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.spatial import KDTree

from gauge import compiler
from lattice_flows.manifolds.spaces import Space
from lattice_flows.manifolds.student_mixture import (
    StudentComponent,
    StudentMixture,
    embed_points,
    map_to_coordinates,
)
from lattice_flows.training.density.split import PointSplit, estimate_mean, flatten_vectors

MAX_KERNEL_DIMENSION = 8
_MAX_CENTRE_COORDINATE_COUNT = 1 << 15
_MAX_VALIDATION_ROW_COUNT = 2000
_DEGREES = 3
_ISOTROPIC_FRACTION = 0.03
_PRIOR_ROW_COUNT = 5
_STACKING_ITERATION_COUNT = 100


class _Bandwidth(NamedTuple):
    """A kernel's scale matrix is `factor` S (median tr S / tr S)^`damping`.

    S is the scatter matrix of its `neighbour_count` nearest points about it.
    """

    neighbour_count: int
    factor: float
    damping: float


_BANDWIDTHS = (
    _Bandwidth(40, 0.04, 0.5),
    _Bandwidth(40, 0.2, 0.0),
    _Bandwidth(3, 0.5, 0.0),
    _Bandwidth(40, 0.01, 1.0),
)
"""If the first gains less than a standard error, the others are not tried."""


class KernelFit(NamedTuple):
    """The `kernels`, and their `weight` in a mixture with the flow."""

    kernels: StudentMixture
    weight: float
    validation_log_q: np.ndarray
    """Of that mixture, `[row]`, before the validation points became centres too."""


def fit_kernels(space: Space, split: PointSplit, flow_log_q: np.ndarray) -> KernelFit | None:
    """Return None unless kernels raise the mean of `flow_log_q` significantly.

    `flow_log_q` `[row]` is at `split.validation`. The weights of the flow and the bandwidths
    maximise the validation likelihood. The final kernels are centred on the validation points too.
    """
    max_centre_count = _MAX_CENTRE_COORDINATE_COUNT // space.dim
    compute_log_density = compiler.compile_function(StudentMixture.log_density)
    rows = slice(_MAX_VALIDATION_ROW_COUNT)
    log_terms = flow_log_q[None, rows]
    for components in _generate_kernels(space, split.training[:, :max_centre_count]):
        kernels = StudentMixture(space, components, np.ones(len(components.centre)))
        log_terms = np.vstack([log_terms, compute_log_density(kernels, split.validation[:, rows])])
        weights, log_q = _stack_densities(log_terms)
        gain, error = estimate_mean(log_q - log_terms[0], split.validation_groups[rows])
        if not gain > error:
            return None
    centres = np.hstack([split.training, split.validation])[:, :max_centre_count]
    fields = map(np.concatenate, zip(*_generate_kernels(space, centres), strict=True))
    kernel_weights = np.repeat(weights[1:], centres.shape[1])
    kernels = StudentMixture(space, StudentComponent(*fields), kernel_weights)
    return KernelFit(kernels, float(1 - weights[0]), log_q)


def _stack_densities(log_terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return weights w `[k]`, and log q = log Σ_k w_k exp(`log_terms`[k]) `[row]`.

    EM maximises Σ log q + `_PRIOR_ROW_COUNT` Σ log w. The prior lowers the variance of w.
    """
    largest = log_terms.max(axis=0)
    terms, weights = np.exp(log_terms - largest), np.ones(len(log_terms))
    for _ in range(_STACKING_ITERATION_COUNT):
        weights = weights * (terms / (weights @ terms)).sum(axis=1) + _PRIOR_ROW_COUNT
        weights /= weights.sum()
    return weights, np.log(weights @ terms) + largest


def _generate_kernels(space: Space, points: np.ndarray) -> Iterator[StudentComponent]:
    """For each of `_BANDWIDTHS`, yield the kernels at `points` `[coordinate, row]`, stacked."""
    rows = flatten_vectors(vectors := embed_points(space, points))
    count = min(max(each.neighbour_count for each in _BANDWIDTHS), len(rows) - 1)
    _, neighbours = KDTree(rows).query(rows, range(2, count + 2))
    create_kernels = compiler.compile_function(_create_kernels)
    for bandwidth in _BANDWIDTHS:
        yield create_kernels(vectors, neighbours, bandwidth)


def _create_kernels(vectors: Array, neighbours: Array, bandwidth: _Bandwidth) -> StudentComponent:
    """Return a component at each of `vectors`, from its `neighbours` `[row, rank]`, stacked."""
    is_near = jnp.arange(neighbours.shape[1]) < bandwidth.neighbour_count

    def compute_scatter(centre: Array, indices: Array) -> Array:
        # In a small table, a neighbour may be near the antipode, where coordinates diverge.
        coordinates = is_near * jnp.clip(map_to_coordinates(centre, vectors[..., indices]), -1, 1)
        scatter = coordinates @ coordinates.T / is_near.sum()
        # A few neighbours do not span many dimensions.
        fraction = _ISOTROPIC_FRACTION * math.ceil(len(scatter) / 2) ** 2
        return scatter + fraction * jnp.diag(scatter).mean() * jnp.eye(len(scatter))

    scatters = jax.vmap(compute_scatter, (-1, 0))(vectors, neighbours)
    traces = jnp.trace(scatters, axis1=1, axis2=2)[:, None, None] + 1e-30
    scatters *= bandwidth.factor * (jnp.median(traces) / traces) ** bandwidth.damping
    degrees = jnp.full(len(vectors), _DEGREES, float)
    return jax.vmap(StudentComponent.from_scale_matrix, (-1, 0, None))(vectors, scatters, degrees)
