"""Losses for a user's energy, tempered from the flow's base distribution to the target."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from gauge.compiler import insert_fusion_barrier
from lattice_flows.manifolds.flow import Flow
from lattice_flows.training.gradient import Batch, Metrics

# This fraction of the forward loss's points is uniform, to recover modes that the flow misses.
_UNIFORM_FRACTION = 0.125
_MAX_WEIGHT = 10.0
_MIN_STEP_FRACTION = 0.05


class Tempering(NamedTuple):
    """The energy is scaled by a factor that grows geometrically from `initial_factor` to 1."""

    initial_factor: float
    training_fraction: float
    """The fraction of the training over which the factor grows."""

    @classmethod
    def from_energies(cls, training_fraction: float, energies: np.ndarray) -> "Tempering":
        """Start at 1 / max(median - minimum, 1) of `energies`, sampled from the base."""
        finite_energies = energies[np.isfinite(energies)]
        spread = np.median(finite_energies) - finite_energies.min() if len(finite_energies) else 0
        return cls(1 / max(spread, 1), training_fraction)

    def compute_factor(self, progress: Array) -> Array:
        """Return the factor of the energy at `progress`, which runs from 0 to 1."""
        return jnp.where(
            progress < self.training_fraction,
            self.initial_factor ** (1 - progress / self.training_fraction),
            1,
        )


@dataclass(frozen=True)
class EnergyLoss:
    """A surrogate loss `[stream]` by `kind`, with the batch's KL(q‖p) and ESS as metrics.

    "forward" has the gradient of KL(p‖q), as the score weighted by p - q. It keeps the weights of
    separated modes right and needs no derivative of the energy, but is noisy where the ESS is low.
    "reverse" has that of KL(q‖p), and needs no inverse. "path" omits its zero-mean score term,
    so its variance vanishes at the optimum.
    """

    energy: Callable[[Array], Array]
    kind: str

    def __call__(
        self, flow: Flow, tempering: Tempering, batch: Batch, progress: Array
    ) -> tuple[Array, Metrics]:
        uniforms, factor = (
            batch.streams.sample_uniform((flow.uniform_count,)),
            tempering.compute_factor(progress),
        )
        points, log_q = (
            stop_gradient(flow) if self.kind == "forward" else flow
        ).transform_uniforms(uniforms)
        if self.kind == "forward":
            mixture_uniforms = batch.streams.sample_uniform(
                (flow.base.space.uniform_count + 1,), branch=1
            )
            uniform_points = flow.base.space.transform_uniforms(mixture_uniforms[1:])
            points = insert_fusion_barrier(
                jnp.where(mixture_uniforms[0] < _UNIFORM_FRACTION, uniform_points, points)
            )
        if self.kind != "reverse":
            log_q = (flow if self.kind == "forward" else stop_gradient(flow)).log_density(points)
        energy = self.energy(points)
        log_p = (1 - factor) * flow.base.log_density(points) - factor * energy
        uniform_fraction = _UNIFORM_FRACTION * (self.kind == "forward")
        losses, metrics = compute_divergence_loss(self.kind, log_p, log_q, batch, uniform_fraction)
        return losses, metrics._replace(undefined_fraction=~(energy > -jnp.inf))


def compute_divergence_loss(
    kind: str, log_p: Array, log_q: Array, batch: Batch, uniform_fraction: float = 0.0
) -> tuple[Array, Metrics]:
    """Return the surrogate loss `[stream]` of `kind`, and the metrics of `EnergyLoss`.

    `log_p` is unnormalised. A `uniform_fraction` of the points is uniform, and the rest follow q.
    """
    log_ratios = stop_gradient(jnp.stack([log_p, log_q]))
    if uniform_fraction:
        log_ratios -= jnp.logaddexp(
            log_ratios[1] + np.log(1 - uniform_fraction), np.log(uniform_fraction)
        )
    else:
        log_ratios -= log_ratios[1]
    global_log_ratios = batch.gather_values(log_ratios)
    log_means = jax.nn.logsumexp(global_log_ratios, axis=1, keepdims=True) - np.log(batch.size)
    p, q = insert_fusion_barrier(jnp.exp(log_ratios - log_means))
    divergence, ess = _compute_divergence_and_ess(*global_log_ratios - log_means)
    if kind != "forward":
        return log_q - log_p, Metrics(divergence, ess)
    # At low ESS a few large weights dominate the gradient, and full steps would undo progress.
    damping = 1 - jnp.maximum(ess, _MIN_STEP_FRACTION)
    return -jnp.minimum(p - q, _MAX_WEIGHT) * log_q, Metrics(divergence, ess, damping)


def _compute_divergence_and_ess(log_p: Array, log_q: Array) -> tuple[Array, Array]:
    """Return KL(q‖p) over p > 0 and the ESS. Inputs are relative to the sampling density."""
    divergence = jnp.where(jnp.isfinite(log_p), jnp.exp(log_q) * (log_q - log_p), 0).mean()
    return divergence, jnp.nan_to_num(1 / jnp.exp(2 * log_p - log_q).mean())
