"""The initial base of a fit: a `StudentMixture` by expectation maximisation (EM)."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from gauge import compiler
from lattice_flows.config.fit import get_max_component_count
from lattice_flows.manifolds.spaces import Space
from lattice_flows.manifolds.student_mixture import (
    StudentComponent,
    StudentMixture,
    embed_points,
    map_from_coordinates,
    map_to_coordinates,
)
from lattice_flows.training.density.split import PointSplit, estimate_mean, flatten_vectors

_MAX_ROW_COUNT = 20_000
_MAX_ITERATION_COUNT, _MAX_STALLED_ITERATION_COUNT = 30, 3
_MIN_GAIN = 3e-4
"""In nats per row: an iteration that gains less is the last."""
_MIN_ROWS_PER_COMPONENT = 4
_INITIAL_EXCESS_DEGREES, _MAX_EXCESS_DEGREES = 6, 60
_MIN_SHRINKAGE = 1e-9
_SEED_TRIAL_COUNT = 4


class _Candidate(NamedTuple):
    validation_log_q: np.ndarray
    components: list[StudentComponent]
    weights: np.ndarray


def fit_mixture(
    space: Space, split: PointSplit, component_count: int | None, seed: int
) -> StudentMixture:
    """Return a mixture of a uniform component and up to `component_count` others.

    If that is None, 1, 2, 4, … are tried until two in turn do not raise the validation likelihood
    by its standard error.
    """
    rng, training = np.random.default_rng([seed, 1]), split.training[:, :_MAX_ROW_COUNT]
    vectors = embed_points(space, np.hstack([training, split.validation]))
    solver = _Solver(StudentComponent.create_uniform(space), vectors, training.shape[1])
    row_limit = training.shape[1] // (2 * _MIN_ROWS_PER_COMPONENT)
    count = min(component_count or 1, row_limit)
    max_count = count if component_count else min(get_max_component_count(space.dim), row_limit)
    best, best_count = solver.fit_candidate(count, rng), count
    while (count := 2 * count) <= min(max(4 * best_count, 8), max_count):
        candidate = solver.fit_candidate(count, rng)
        gains = candidate.validation_log_q - best.validation_log_q
        gain, error = estimate_mean(gains, split.validation_groups)
        if gain > error:
            best, best_count = candidate, count
    fields = map(np.stack, zip(*best.components, strict=True))
    return StudentMixture(space, StudentComponent(*fields), best.weights)


class _Solver:
    """EM on the first `row_count` of `vectors`; the rest validate. It compiles only once."""

    def __init__(self, uniform: StudentComponent, vectors: np.ndarray, row_count: int) -> None:
        self._uniform, self._row_count = uniform, row_count
        self._rows = flatten_vectors(vectors)[:row_count]
        self._vectors, self._training = jax.device_put((vectors, vectors[..., :row_count]))
        self._compute_log_density: Callable = compiler.compile_function(
            StudentComponent.compute_log_density
        )
        self._update_component = compiler.compile_function(_update_component)

    def fit_candidate(self, count: int, rng: np.random.Generator) -> _Candidate:
        """Return the iterate of highest validation likelihood, from `count` random clusters."""
        components, responsibilities = self._create_clusters(count, rng)
        candidates, previous_log_density, uniform_size = [], -math.inf, 0.01 * self._row_count
        for _ in range(_MAX_ITERATION_COUNT):
            sizes = responsibilities.sum(axis=1)
            indices = np.flatnonzero(sizes >= _MIN_ROWS_PER_COMPONENT)
            components = [
                self._update_component(components[index], self._training, responsibilities[index])
                for index in indices
            ]
            weights = np.append(sizes[indices], uniform_size + 1)
            weights /= weights.sum()
            log_densities = [self._compute_log_density(each, self._vectors) for each in components]
            terms = np.stack([*log_densities, np.zeros(self._vectors.shape[-1])])
            largest = terms.max(axis=0)
            terms = weights[:, None] * np.exp(terms - largest)
            totals = terms.sum(axis=0)
            fractions = (terms / totals)[:, : self._row_count]
            responsibilities, uniform_size = fractions[:-1], fractions[-1].sum()
            training, validation = np.split(largest + np.log(totals), [self._row_count])
            candidates.append(_Candidate(validation, [*components, self._uniform], weights))
            best_index = int(np.argmax([each.validation_log_q.mean() for each in candidates]))
            is_stalled = len(candidates) - best_index > _MAX_STALLED_ITERATION_COUNT
            if is_stalled or abs(training.mean() - previous_log_density) < _MIN_GAIN:
                break
            previous_log_density = training.mean()
        return candidates[best_index]

    def _create_clusters(
        self, count: int, rng: np.random.Generator
    ) -> tuple[list[StudentComponent], np.ndarray]:
        """Return isotropic components at greedy k-means++ seeds, and memberships `[count, row]`."""
        rows, uniform = self._rows, self._uniform
        squares = np.full(len(rows), 4.0 * len(uniform.centre))
        labels, centres = np.zeros(len(rows), int), []
        for label in range(count):
            trials = rows[rng.choice(len(rows), _SEED_TRIAL_COUNT, p=squares / squares.sum())]
            trial_squares = np.maximum(2 * (len(uniform.centre) - trials @ rows.T), 1e-15)
            index = np.minimum(squares, trial_squares).sum(axis=1).argmin()
            labels = np.where(trial_squares[index] < squares, label, labels)
            squares = np.minimum(squares, trial_squares[index])
            centres.append(trials[index].reshape(uniform.centre.shape))
        memberships = (labels == np.arange(count)[:, None]).astype(float)
        # A coordinate is half an angle.
        variances = (memberships @ squares + 1e-15) / (memberships.sum(axis=1) + 1) / 4
        log_precisions = -np.log(variances / len(uniform.offset))[:, None] / 2 + uniform.offset
        components = [
            uniform._replace(
                centre=centre,
                log_precision=log_precision,
                log_excess_degrees=np.full(len(centre), math.log(_INITIAL_EXCESS_DEGREES)),
            )
            for centre, log_precision in zip(centres, log_precisions, strict=True)
        ]
        return components, memberships


def _update_component(
    component: StudentComponent, vectors: Array, responsibilities: Array
) -> StudentComponent:
    """The M step of a t density, from `vectors` `[factor, d + 1, row]`.

    The centre moves to the new mean, and the scale matrix is transformed to its coordinates.
    """
    d, degrees = component.factor_dim, component.degrees[..., None]
    deviates = compiler.insert_fusion_barrier(
        component.whiten_coordinates(map_to_coordinates(component.centre, vectors))
    )
    beta_variates = compiler.insert_fusion_barrier(
        degrees / (degrees + (deviates**2).sum(axis=1, keepdims=True))
    )
    row_count = responsibilities.sum()
    beta_mean = (responsibilities * beta_variates).sum(axis=-1, keepdims=True) / row_count
    beta_variance = (responsibilities * (beta_variates - beta_mean) ** 2).sum(axis=-1) / row_count
    # The method of moments for Beta(ν/2, d/2), which ν / (ν + |z|²) follows.
    new_degrees = (
        2 * (beta_mean * (1 - beta_mean)).ravel() / (beta_variance.ravel() + 1e-30) - 2 - d
    )
    weights = responsibilities * beta_variates / (row_count * beta_mean)
    mean = (weights * deviates).sum(axis=-1, keepdims=True)
    residuals = (jnp.sqrt(weights) * (deviates - mean)).reshape(mean.size, -1)
    factor = solve_triangular(component.whitening, jnp.eye(mean.size), lower=True)

    def move_point(mean: Array) -> Array:
        return map_from_coordinates(component.centre, factor @ mean[:, None])

    centre = move_point(mean.ravel())[..., 0]
    jacobian = jax.jacfwd(lambda mean: map_to_coordinates(centre, move_point(mean))[:, 0])(
        mean.ravel()
    )
    scale_matrix = jacobian @ (residuals @ residuals.T) @ jacobian.T
    return StudentComponent.from_scale_matrix(
        centre,
        _shrink_correlations(scale_matrix, row_count),
        jnp.minimum(new_degrees, 2 * d + _MAX_EXCESS_DEGREES),
    )


def _shrink_correlations(matrix: Array, row_count: Array) -> Array:
    """Scale the correlations r of `matrix` by 1 - Σ var(r) / Σ r², with var(r) = (1 - r²)² / n."""
    variances, is_off_diagonal = jnp.diag(matrix) + 1e-30, 1 - jnp.eye(len(matrix))
    squares = matrix**2 / jnp.outer(variances, variances)
    noise = (is_off_diagonal * (1 - squares) ** 2).sum() / row_count
    shrinkage = jnp.clip(noise / ((is_off_diagonal * squares).sum() + 1e-30), _MIN_SHRINKAGE, 1)
    return matrix * (1 - shrinkage * is_off_diagonal)
