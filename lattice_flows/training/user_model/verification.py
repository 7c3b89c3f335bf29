"""The tests that a user's model must pass before its weights enter an estimate."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from scipy.special import expit

from gauge import compiler
from gauge.random_streams import RandomStreams, StreamDomain
from lattice_flows.models.coupling_flow import HaarModel
from lattice_flows.training.user_model.geometry import Geometry, get_built_in_base
from lattice_flows.training.user_model.jacobian import compare_with_jacobian

MAX_JACOBIAN_DIMENSION = 2048
_MAX_JACOBIAN_SAMPLE_COUNT = 8
_MAX_DISTANCE = 1e-8
_TOLERANCE_PER_ROOT_DIMENSION = 1e-6
_COORDINATES_PER_CALL, _MAX_BATCH_SIZE, _MAX_CALL_COUNT = 1 << 15, 1024, 16
# Without a Jacobian, this many times more samples must give the normalisation to this error.
_FALLBACK_FACTOR, _MAX_NORMALISATION_ERROR = 16, 0.01
_SIGMA_COUNT = 6
# An event of probability this / sample count is absent from a sample with probability 6e-6.
_UNSEEN_EVENT_COUNT = 12
_PERTURBATION_SCALES = 0.3 * 3.0 ** -np.arange(10)
_MAX_LOG_Q_CHANGE = 2.0
_FINGERPRINT_SCALE, _FINGERPRINT_VALUE_COUNT = 0.01, 4


class VerificationError(Exception):
    """A failed test. The message has the measured discrepancy and a remedy."""


class _Samples(NamedTuple):
    """The arrays have the sample axis last. A compiled program returns them to the host."""

    points: Any
    """Projected onto the manifold."""
    log_q: Any
    distances: Any
    features: Any


class ModelVerifier:
    """Tests models on `geometry`. Its methods raise `VerificationError`."""

    def __init__(self, geometry: Geometry) -> None:
        self._geometry, dimension = geometry, geometry.dimension
        self._batch_size = min(max(_COORDINATES_PER_CALL // dimension, 2), _MAX_BATCH_SIZE)
        self._tolerance = _TOLERANCE_PER_ROOT_DIMENSION * math.sqrt(dimension)

    def compute_fingerprint_values(self, model: nnx.Module) -> np.ndarray:
        """Return log q at a few uniform points, with slightly perturbed weights."""
        points = self._call_program(_sample_uniform_points, self._select_streams(0))[0]
        log_q = self._compute_log_q(_add_noise(model, _FINGERPRINT_SCALE), points)
        return np.nan_to_num(log_q[:_FINGERPRINT_VALUE_COUNT])

    def perturb_weights(self, model: nnx.Module) -> nnx.Module:
        """Return a copy with noise on its weights, as an identity map hides a wrong Jacobian.

        The noise changes log q by about 1, so that a flow near the identity still overlaps the
        uniform density, and no deep flow becomes ill-conditioned.
        """
        log_q = self._draw_samples(model, self._select_streams(0)).log_q
        for scale in _PERTURBATION_SCALES:
            perturbed = _add_noise(model, scale)
            changes = self._draw_samples(perturbed, self._select_streams(0)).log_q - log_q
            if np.isfinite(changes).all() and np.mean(changes**2) < _MAX_LOG_Q_CHANGE**2:
                break
        return perturbed

    def check_round_trip(self, model: nnx.Module) -> None:
        """Require valid samples that depend only on their streams, with a reproducible log q."""
        samples = self._draw_samples(model, indices := self._select_streams(0))
        # log q = +inf marks a failed draw, which has weight 0.
        is_kept = samples.log_q != np.inf
        if not (is_kept.any() and np.isfinite(samples.log_q[is_kept]).all()):
            raise VerificationError("the log q of a sample is not finite. Make it finite")
        if not (distance := samples.distances[is_kept].max()) <= _MAX_DISTANCE:
            raise VerificationError(
                f"a sample is {distance:.3g} away from the group or space (tolerance "
                f"{_MAX_DISTANCE:g}). Map it exactly onto the manifold, in double precision"
            )
        # Repeating one sample changes both its lane and the other members of its batch.
        lanes = np.full(len(indices), np.flatnonzero(is_kept)[-1])
        self._require_small_errors(
            self._draw_samples(model, indices[lanes]).log_q - samples.log_q[lanes],
            "the log q of a sample changes with the rest of its batch",
            "Do not reduce over the last axis, and draw only from the given streams",
        )
        self._require_small_errors(
            (self._compute_log_q(model, samples.points) - samples.log_q)[is_kept],
            "the round trip fails: the log q of a sample, evaluated again from the point, differs",
            "Check the inverse, the signs of the log-determinants, and that the masks fit",
        )

    def check_density(self, model: nnx.Module, *, is_trained: bool) -> None:
        """Require that log q is the normalised density of the samples.

        A trained model may not overlap the uniform density, so its statistical test need not be
        conclusive.
        """
        has_jacobian = self._check_jacobian(model)
        factor = 1 if has_jacobian else _FALLBACK_FACTOR
        error = self.check_normalisation(model, factor * _MAX_CALL_COUNT)
        if not (has_jacobian or is_trained or error < _MAX_NORMALISATION_ERROR):
            raise VerificationError(
                "its density cannot be verified. Its sampler is not a one-to-one function of its "
                f"uniforms, and a statistical test has a relative error of {error:.2g} (limit "
                f"{_MAX_NORMALISATION_ERROR:g}). Use one uniform per degree of freedom, or put "
                "your layers on a built-in base with LinkFlow or Flow"
            )

    def check_normalisation(self, model: nnx.Module, call_count: int = _MAX_CALL_COUNT) -> float:
        """Test ⟨g / (1 + q)⟩ over samples = ⟨g q / (1 + q)⟩ over uniform points, for bounded g.

        This is Bennett's identity. It detects a map that covers the manifold partly or twice,
        whose Jacobian is still right. Return the relative error of the two sides' ratio at g = 1.
        """
        sample_terms, uniform_terms = [], []
        for call_index in range(call_count):
            samples = self._draw_samples(model, self._select_streams(2 * call_index))
            sample_terms.append(_weight_features(-samples.log_q, samples.features))
            points, features = self._call_program(
                _sample_uniform_points, self._select_streams(2 * call_index + 1)
            )
            if not ((log_q := self._compute_log_q(model, points)) > -np.inf).all():
                raise VerificationError(
                    f"log q is {log_q.min()} at a random point. Make q positive everywhere, and "
                    "compute it in logarithms"
                )
            uniform_terms.append(_weight_features(log_q, features))
        terms = np.stack([np.hstack(sample_terms), np.hstack(uniform_terms)])
        (sampled, uniform), sample_count = terms.mean(axis=-1), terms.shape[-1]
        errors = np.sqrt(terms.var(axis=-1).sum(axis=0) / sample_count)
        excesses = abs(sampled - uniform) - _SIGMA_COUNT * errors
        if (excess := excesses.max()) > _UNSEEN_EVENT_COUNT / sample_count or np.isnan(excess):
            index = excesses.argmax()
            raise VerificationError(
                "q is not the normalised density of the samples: the two sides of Bennett's "
                f"identity are {sampled[index]:.3g} and {uniform[index]:.3g}, with an error of "
                f"{errors[index]:.2g}. Make the map cover the manifold exactly once, and q "
                "relative to the uniform measure of total 1"
            )
        return (errors[0] + 1 / sample_count) / max(min(sampled[0], uniform[0]), 1 / sample_count)

    def _check_jacobian(self, model: nnx.Module) -> bool:
        """Return whether the sampler is one to one, so that the test applies."""
        geometry = self._geometry
        sample_count = min(MAX_JACOBIAN_DIMENSION // geometry.dimension, _MAX_JACOBIAN_SAMPLE_COUNT)
        try:
            results = compare_with_jacobian(geometry, model, range(max(sample_count, 2)))
        except (ValueError, NotImplementedError) as error:
            raise VerificationError(
                f"its sampler has no reverse-mode derivative: {str(error).splitlines()[0]}. Give "
                "each root finder one with jax.lax.custom_root"
            ) from None
        uniform_count = max(result.uniform_count for result in results)
        if uniform_count < geometry.dimension - geometry.gauge_dimension:
            raise VerificationError(
                f"a sample has {geometry.dimension} degrees of freedom, and a derivative with "
                f"respect to only {uniform_count} uniforms. Draw every random number with "
                "streams.sample_uniform, with another branch in each call"
            )
        base = get_built_in_base(model)
        # A built-in base other than the Haar measure may fix the gauge.
        if geometry.gauge_dimension and not isinstance(base, HaarModel | None):
            self._check_gauge_invariance(model)
        errors = np.array([each.log_q_error for each in results if each.log_q_error is not None])
        if len(errors) < len(results) or self._is_multiple_cover(errors):
            return False
        self._require_small_errors(
            errors,
            "log q differs from the density that the autodiff Jacobian of its sampler gives",
            "Correct the log-determinant, and check that the masks fit",
        )
        if uniform_count < geometry.dimension:
            self._check_gauge_invariance(model)
        return True

    def _is_multiple_cover(self, errors: np.ndarray) -> bool:
        """Whether `errors` are all log k, as for a k-to-one sampler, with k a power of 2 or 3."""
        log_factors = np.log([[2], [3]])
        log_counts = log_factors * np.round(errors[0] / log_factors).clip(min=1)
        return bool((abs(errors - log_counts) < self._tolerance).all(axis=1).any())

    def _check_gauge_invariance(self, model: nnx.Module) -> None:
        samples = self._draw_samples(model, self._select_streams(0))
        shape = self._geometry.gauge_dimension, self._batch_size
        uniforms = np.random.default_rng(0).random(shape)
        points = self._call_program(_transform_gauge, samples.points, uniforms)
        self._require_small_errors(
            (self._compute_log_q(model, points) - samples.log_q)[samples.log_q != np.inf],
            "its sampler fixes the gauge, and log q changes under a gauge transformation",
            "Make every layer gauge equivariant",
        )

    def _require_small_errors(self, errors: np.ndarray, finding: str, remedy: str) -> None:
        if not (error := abs(errors).max()) <= self._tolerance:
            raise VerificationError(
                f"{finding}, by {error:.3g} (tolerance {self._tolerance:.2g}). {remedy}"
            )

    def _select_streams(self, batch_index: int) -> np.ndarray:
        return batch_index * self._batch_size + np.arange(self._batch_size)

    def _draw_samples(self, model: nnx.Module, stream_indices: np.ndarray) -> _Samples:
        return self._call_program(_draw_samples, model, stream_indices)

    def _compute_log_q(self, model: nnx.Module, points: Any) -> np.ndarray:
        return self._call_program(type(self._geometry).compute_log_q, model, points)

    def _call_program(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return jax.tree.map(np.asarray, _compile_program(function)(self._geometry, *arguments))


@functools.cache
def _compile_program(function: Callable[..., Any]) -> Callable[..., Any]:
    return compiler.compile_function(function, static_argnums=0)


def _draw_samples(geometry: Geometry, model: nnx.Module, stream_indices: Array) -> _Samples:
    streams = RandomStreams(0, StreamDomain.SURVEY, stream_indices)
    points: Any
    points, log_q = compiler.insert_fusion_barrier(geometry.draw_points(model, streams))
    projected, distances = geometry.project_points(points)
    return _Samples(projected, log_q, distances, geometry.compute_features(points))


def _sample_uniform_points(geometry: Geometry, stream_indices: Array) -> tuple[Any, Array]:
    streams = RandomStreams(0, StreamDomain.SURVEY, stream_indices)
    points: Any = compiler.insert_fusion_barrier(geometry.sample_uniform_points(streams))
    return points, geometry.compute_features(points)


def _transform_gauge(geometry: Geometry, points: Any, uniforms: Array) -> Any:
    return geometry.transform_gauge(points, jnp.asarray(uniforms))


def _weight_features(logits: np.ndarray, features: np.ndarray) -> np.ndarray:
    """Return w g `[g, sample]`, with w = expit(`logits`), for g = 1, 4 w (1 - w) and `features`."""
    weights = expit(logits)
    return weights * np.vstack([np.ones_like(weights), 4 * weights * (1 - weights), features])


def _add_noise(model: nnx.Module, scale: float) -> nnx.Module:
    rng = np.random.default_rng(0)
    parts: Any = nnx.split(model, nnx.Param, ...)
    graph, weights, *rest = parts
    noisy_weights = jax.tree.map(lambda each: each + scale * rng.normal(size=each.shape), weights)
    return nnx.merge(graph, noisy_weights, *rest)
