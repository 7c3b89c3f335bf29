"""The density of a sampler, from the autodiff Jacobian of its points with respect to its uniforms.

If the map from uniforms to points is one to one, q = volume / |det J|. A sampler that fixes the
gauge is completed by a Haar-distributed gauge transformation.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gauge import compiler
from gauge.random_streams import RandomStreams, StreamDomain
from lattice_flows.training.user_model.geometry import Geometry

_COORDINATES_PER_CALL, _MIN_LANE_COUNT = 1 << 15, 8


class JacobianResult(NamedTuple):
    """The comparison at one sample."""

    uniform_count: int
    """The number of uniforms on which the point depends continuously."""
    log_q_error: float | None
    """The reported log q less log(volume / |det J|), or None if the map is not one to one."""


def compare_with_jacobian(
    geometry: Geometry, model: Any, stream_indices: range
) -> list[JacobianResult]:
    """Return the result for the sample of `model` from each of `stream_indices`."""
    recorded: list[np.ndarray] = []

    def record_uniforms(uniforms: Array) -> Array:
        jax.debug.callback(lambda values: recorded.append(np.ravel(values)), uniforms)
        return uniforms

    @jax.jit
    def run_sampler(model: Any, indices: Array) -> None:
        geometry.draw_jacobian_points(model, _intercept_streams(indices, record_uniforms))

    results = []
    for index in stream_indices:
        # A sentinel, which no stream yields, keeps the table of uniforms from being empty.
        recorded[:] = [np.ones(1)]
        run_sampler(model, np.array([index]))
        jax.effects_barrier()
        uniforms = np.unique(np.concatenate(recorded))
        results.append(_compare_sample(geometry, model, index, uniforms))
    return results


def _compare_sample(
    geometry: Geometry, model: Any, stream_index: int, uniforms: np.ndarray
) -> JacobianResult:
    """Every lane of a batch draws the same sample, and yields another row of the Jacobian."""
    row_count, rng = geometry.coordinate_count, np.random.default_rng(stream_index)
    lane_count = min(max(_COORDINATES_PER_CALL // row_count, _MIN_LANE_COUNT), max(row_count, 32))
    gauge_uniforms = np.repeat(rng.random((geometry.gauge_dimension, 1)), lane_count, axis=1)
    inputs = np.repeat(uniforms[:, None], lane_count, axis=1)
    differentiate = functools.partial(_compile_gradient(), geometry, model, stream_index, uniforms)
    blocks = []
    for start in range(0, row_count, lane_count):
        directions = np.eye(row_count, lane_count, -start)
        gradients, log_q = differentiate((inputs, gauge_uniforms), directions)
        blocks.append(np.concatenate(gradients).T)
    jacobian = np.concatenate(blocks)[:row_count]
    is_used = jacobian[:, : len(uniforms)].any(axis=0)
    uniform_count = int(is_used.sum())

    # A uniform without a derivative is either unused or makes a discrete choice.
    inputs[~is_used] = rng.random((len(uniforms) - uniform_count, lane_count))
    other_log_q = differentiate((inputs, gauge_uniforms), directions)[1]
    has_choice = not np.allclose(other_log_q, log_q, rtol=1e-12, equal_nan=True)
    fixes_gauge = uniform_count + geometry.gauge_dimension == geometry.dimension
    if has_choice or not (fixes_gauge or uniform_count == geometry.dimension):
        return JacobianResult(uniform_count, None)
    is_column = np.concatenate([is_used, np.full(geometry.gauge_dimension, fixes_gauge)])
    return JacobianResult(
        uniform_count,
        float(log_q[0]) - geometry.log_volume + _compute_log_determinant(jacobian[:, is_column]),
    )


def _compute_log_determinant(jacobian: np.ndarray) -> float:
    """Return log √det JᵀJ. On a sphere, J has one more row than it has columns."""
    if not np.isfinite(jacobian).all():
        return np.nan
    square = jacobian if len(jacobian) == jacobian.shape[1] else np.linalg.qr(jacobian, mode="r")
    return float(np.linalg.slogdet(square)[1])


@functools.cache
def _compile_gradient() -> Callable[..., Any]:
    def compute_gradient(
        geometry: Geometry,
        model: Any,
        stream_index: Array,
        uniforms: Array,
        inputs: tuple[Array, Array],
        directions: Array,
    ) -> Any:
        """Replace each of the sorted `uniforms` by its row of `inputs[0]`, and differentiate."""
        lanes = jnp.arange(directions.shape[-1])

        def project_sample(inputs: tuple[Array, Array]) -> tuple[Array, Array]:
            # A value identifies a uniform even where its branch is traced, or is drawn twice.
            streams = _intercept_streams(
                jnp.full(len(lanes), stream_index),
                lambda values: inputs[0][jnp.searchsorted(uniforms, values), lanes],
            )
            points: Any
            points, log_q = geometry.draw_jacobian_points(model, streams)
            points = geometry.transform_gauge(points, inputs[1])
            return geometry.project_displacement(points, directions), log_q

        return jax.grad(project_sample, has_aux=True)(inputs)

    return compiler.compile_function(compute_gradient, static_argnums=0)


def _intercept_streams(indices: Array, replace_uniforms: Callable[[Array], Array]) -> RandomStreams:
    """Return streams that pass their double-precision uniforms through `replace_uniforms`."""

    class InterceptedStreams(RandomStreams):
        def sample_uniform(self, *arguments: Any, **keywords: Any) -> Array:
            return replace_uniforms(super().sample_uniform(*arguments, **keywords))

        def select_uniforms(self, *arguments: Any, **keywords: Any) -> Array:
            return replace_uniforms(super().select_uniforms(*arguments, **keywords))

    return InterceptedStreams(0, StreamDomain.SURVEY, indices)
