"""The shape and mass of one mode of an energy, from Langevin chains that start at its minimum."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array
from scipy.special import expit, logsumexp

from gauge import compiler
from lattice_flows.manifolds.modes import (
    ModeDensity,
    compute_chart_log_measure,
    count_mode_uniforms,
    map_from_chart,
)
from lattice_flows.targets.target import EnergyTarget

CHAIN_COUNT = 256
MIN_MISSED_WEIGHT = 30.0
"""A mode is missed if its median weight is this many times the mean weight of the model's draws."""

_ROUND_COUNT = 5
_SNAPSHOTS_PER_ROUND = 8
_INITIAL_STEP = 1e-2


class Mode(NamedTuple):
    """A missed mode of the energy, with the `density` fitted to it."""

    density: ModeDensity
    log_mass: float
    """The log of the integral of exp(-energy) over the mode."""
    ess: float
    """The ESS of `density` as a proposal for the mode."""
    log_weights: np.ndarray
    """-energy - log q of the model, at samples from the mode."""


class ModeFitter:
    """Fits the modes of `target` that a model with `compute_log_q` and `log_z` misses."""

    def __init__(
        self,
        target: EnergyTarget,
        compute_log_q: Callable[[np.ndarray], np.ndarray],
        log_z: float,
        rng: np.random.Generator,
        *,
        has_gradient: bool,
    ) -> None:
        self._target, self._compute_log_q, self._rng = target, compute_log_q, rng
        self._min_log_weight = log_z + np.log(MIN_MISSED_WEIGHT)
        self._steps_per_snapshot = 5 if has_gradient else 20
        self._acceptance = 0.6 if has_gradient else 0.25
        self._evaluate_in_chart = compiler.compile_function(
            functools.partial(_evaluate_chart, target, has_gradient)
        )
        self._draw_points = compiler.compile_function(functools.partial(_draw_mode, target))
        self._compiled_log_density = compiler.compile_function(
            ModeDensity.compute_log_density, static_argnums=1
        )

    def compute_log_density(self, density: ModeDensity, points: np.ndarray) -> np.ndarray:
        """Return log `density` at `points`, `[size, batch]`."""
        return np.asarray(self._compiled_log_density(density, self._target.space, points))

    def fit_mode(self, centre: np.ndarray, energy: float) -> Mode | None:
        """The mode with its minimum `energy` at `centre`, or None if the model covers it."""
        dim = self._target.space.dim
        # The excess energy of a harmonic mode has mean and variance dim / 2.
        max_energy = energy + dim / 2 + 4 * np.sqrt(dim / 2) + 3
        coordinates, factor, step = np.zeros((dim, CHAIN_COUNT)), np.eye(dim), _INITIAL_STEP
        for round_index in range(_ROUND_COUNT):
            samples, step = self._run_chains(centre, max_energy, coordinates, factor, step)
            coordinates = samples[:, -CHAIN_COUNT:]
            _, energies, points, _ = map(np.asarray, self._evaluate_in_chart(centre, coordinates))
            log_weights = -energies - self._compute_log_q(points)
            if not np.median(log_weights) > self._min_log_weight:
                return None
            # Chains that have crossed into the model's support would inflate the covariance.
            is_missed = log_weights > self._min_log_weight
            samples = samples[:, np.tile(is_missed, _SNAPSHOTS_PER_ROUND)]
            coordinates = coordinates[:, np.resize(np.flatnonzero(is_missed), CHAIN_COUNT)]
            update = _estimate_factor(np.linalg.solve(factor, samples))
            factor = factor @ update
            step = step / np.diag(update).min() if round_index == 0 else step
        density = ModeDensity(centre, samples.mean(axis=1), factor)
        chain_ratios = (-energies - self.compute_log_density(density, points))[is_missed]
        draw_ratios = np.concatenate([self._draw_log_ratios(density) for _ in range(4)])
        if not np.isfinite(draw_ratios).any():
            return Mode(density, float(np.median(chain_ratios)), 0.0, log_weights)
        ess = np.exp(2 * logsumexp(draw_ratios) - logsumexp(2 * draw_ratios)) / len(draw_ratios)
        return Mode(density, _solve_bridge(chain_ratios, draw_ratios), float(ess), log_weights)

    def _draw_log_ratios(self, density: ModeDensity) -> np.ndarray:
        """-energy - log `density` at its draws, or -inf where the model covers them."""
        shape = count_mode_uniforms(self._target.space), CHAIN_COUNT
        points, energies = map(np.asarray, self._draw_points(density, 1 - self._rng.random(shape)))
        is_missed = -energies - self._compute_log_q(points) > self._min_log_weight
        return np.where(is_missed, -energies - self.compute_log_density(density, points), -np.inf)

    @np.errstate(invalid="ignore", over="ignore")
    def _run_chains(
        self,
        centre: np.ndarray,
        max_energy: float,
        coordinates: np.ndarray,
        factor: np.ndarray,
        step: float,
    ) -> tuple[np.ndarray, float]:
        """Metropolis-adjusted Langevin steps below `max_energy`, preconditioned by `factor`.

        Returns snapshots of the chart coordinates, `[dim, snapshot * chain]`, and the tuned `step`.
        """

        def evaluate_potential(coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            potentials, energies, _, gradients = map(
                np.asarray, self._evaluate_in_chart(centre, coordinates)
            )
            return np.where(energies <= max_energy, potentials, np.inf), factor.T @ gradients

        potentials, gradients = evaluate_potential(coordinates)
        snapshots = []
        for _ in range(_SNAPSHOTS_PER_ROUND):
            for _ in range(self._steps_per_snapshot):
                noise = self._rng.standard_normal(coordinates.shape)
                momenta = noise - step / 2 * gradients
                trials = coordinates + step * factor @ momenta
                trial_potentials, trial_gradients = evaluate_potential(trials)
                kinetic_change = ((momenta - step / 2 * trial_gradients) ** 2 - noise**2).sum(0) / 2
                change = trial_potentials - potentials + kinetic_change
                is_accepted = change < self._rng.standard_exponential(CHAIN_COUNT)
                coordinates = np.where(is_accepted, trials, coordinates)
                potentials = np.where(is_accepted, trial_potentials, potentials)
                gradients = np.where(is_accepted, trial_gradients, gradients)
                step *= np.exp(is_accepted.mean() - self._acceptance)
            snapshots.append(coordinates)
        return np.concatenate(snapshots, axis=1), step


def _evaluate_chart(
    target: EnergyTarget, has_gradient: bool, centre: Array, coordinates: Array
) -> tuple[Array, ...]:
    """In the chart at `centre`: the potential, the energy, the points and the gradient."""

    def compute_potential(coordinates: Array) -> tuple[Array, tuple[Array, Array, Array]]:
        points = map_from_chart(target.space, centre, coordinates)
        energies = target.compute_action(points)
        potentials = energies - compute_chart_log_measure(target.space, coordinates)
        return potentials.sum(), (potentials, energies, points)

    if not has_gradient:
        return *compute_potential(coordinates)[1], jnp.zeros_like(coordinates)
    gradients, values = jax.grad(compute_potential, has_aux=True)(coordinates)
    return *values, jnp.where(jnp.isfinite(gradients), gradients, 0)


def _draw_mode(target: EnergyTarget, density: ModeDensity, uniforms: Array) -> tuple[Array, Array]:
    points = density.transform_uniforms(target.space, uniforms)
    return points, target.compute_action(points)


def _estimate_factor(samples: np.ndarray) -> np.ndarray:
    """The Cholesky factor of the covariance of `[dim, sample]`, without its insignificant part."""
    dim = len(samples)
    covariance = np.atleast_2d(np.cov(samples)) + 1e-24 * np.eye(dim)
    variances = np.diag(covariance)
    correlation_sum = (covariance**2 / np.outer(variances, variances)).sum() - dim
    # Independent coordinates have squared sample correlations of about 1 / (effective count).
    noise_sum = dim * (dim - 1) / (2 * CHAIN_COUNT)
    shrinkage = np.clip(noise_sum / max(correlation_sum, 1e-12), 1e-6, 1)
    return np.linalg.cholesky((1 - shrinkage) * covariance + shrinkage * np.diag(variances))


def _solve_bridge(chain_ratios: np.ndarray, draw_ratios: np.ndarray) -> float:
    """Bennett's log Z, from log(p / g) at samples of p and at draws of a normalised g."""

    def compute_imbalance(log_z: float) -> float:
        return expit(log_z - chain_ratios).mean() - expit(draw_ratios - log_z).mean()

    ratios = np.concatenate([chain_ratios, draw_ratios[np.isfinite(draw_ratios)]])
    return float(scipy.optimize.brentq(compute_imbalance, ratios.min() - 40, ratios.max() + 40))
