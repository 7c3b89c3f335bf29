"""Users' models and losses, loaded by location."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from gauge.groups import SU2, U1
from lattice_flows import manifolds
from lattice_flows.models import blocks


def apply_mobius_map(radius, angles):
    """Return the image of `angles` and the log slopes. The inverse negates `radius`."""
    real, imag = 1 + radius * jnp.cos(angles), radius * jnp.sin(angles)
    return angles - 2 * jnp.arctan(imag / real), jnp.log((1 - radius**2) / (real**2 + imag**2))


class IndependentLinks(NamedTuple):
    """A pytree that is no Flax module: one Möbius map, of every U(1) link.

    The other fields plant faults. They are numbers, so that all faults share compiled code.
    """

    parameters: dict[str, Any]
    sign: float = 1.0
    inverse_sign: float = 1.0
    offset: float = 0.0
    turn_count: float = 1.0
    batch_coupling: float = 0.0
    max_radius: float = 1.0
    second_branch: int = 1

    def sample_links(self, streams, lattice):
        branches = 0, self.second_branch
        uniforms = jnp.stack([streams.sample_uniform((1, *lattice), each) for each in branches])
        angles, log_slopes = apply_mobius_map(
            self.get_radius(), 2 * np.pi * self.turn_count * uniforms
        )
        return tuple(angles), self.sum_log_slopes(-log_slopes)

    def compute_log_q(self, links):
        log_slopes = apply_mobius_map(-self.get_radius(), jnp.stack(links))[1]
        return self.sum_log_slopes(self.inverse_sign * log_slopes)

    def get_radius(self):
        return jnp.tanh(self.parameters["strength"])

    def sum_log_slopes(self, log_slopes):
        """Both methods call this, so its faults pass the round trip."""
        log_q = self.sign * (log_slopes - jnp.log(self.turn_count)).sum(axis=(0, 1, 2, 3))
        log_q *= jnp.where(abs(self.get_radius()) > self.max_radius, 0.99, 1)
        return log_q + self.offset + self.batch_coupling * log_q.mean()


def build_independent_links(config, **faults):
    return IndependentLinks({"strength": np.zeros(())}, **faults)


class ScaledHaar(NamedTuple):
    dtype: str

    def sample_links(self, streams, lattice):
        links, log_q = blocks.HaarModel(SU2).sample_links(streams, lattice)
        return tuple(1.001 * link.astype(self.dtype) for link in links), log_q

    def compute_log_q(self, links):
        return jnp.zeros(links[0].shape[-1])


def build_scaled_haar(config, dtype):
    return ScaledHaar(dtype)


class LinkwiseLayer(NamedTuple):
    """A bijection with the right Jacobian, which is not gauge equivariant."""

    strength: Any

    def transform_links(self, links, *, inverse):
        radius = jnp.tanh(-self.strength if inverse else self.strength)
        angles, log_slopes = apply_mobius_map(radius, jnp.stack(links))
        return tuple(angles), log_slopes.sum(axis=(0, 1, 2, 3))


class AxialHaar(NamedTuple):
    """The Haar measure of U(1), with the links of a maximal tree set to 1."""

    def sample_links(self, streams, lattice):
        (x_links, y_links), log_q = blocks.HaarModel(U1).sample_links(streams, lattice)
        return (x_links.at[:, :-1].set(0), y_links.at[:, 0, :-1].set(0)), log_q

    def compute_log_q(self, links):
        return jnp.zeros(links[0].shape[-1])


class CircleMixture(nnx.Module):
    """Two Möbius densities on the circle. One uniform makes a discrete choice between them."""

    uniform_count = 2

    def __init__(self, sampled_fraction):
        self.radii, self.sampled_fraction = nnx.Param(np.array([0.5, -0.5])), sampled_fraction

    def transform_uniforms(self, uniforms):
        first, second = jnp.tanh(self.radii[...])
        radius = jnp.where(uniforms[0] < self.sampled_fraction, first, second)
        points = apply_mobius_map(radius, 2 * np.pi * uniforms[1:])[0]
        return points, self.log_density(points)

    def log_density(self, points):
        log_slopes = apply_mobius_map(-jnp.tanh(self.radii[...])[:, None], points)[1]
        return jax.nn.logsumexp(log_slopes, axis=0) - np.log(2)


def build_circle_mixture(config, sampled_fraction=0.5):
    return CircleMixture(sampled_fraction)


class Boost(manifolds.Bijection):
    """The conformal map of a sphere towards its last axis."""

    def __init__(self, exponent):
        self.rapidity, self.exponent = nnx.Param(np.zeros(())), exponent

    def transform_points(self, points, *, inverse):
        rapidity = -self.rapidity[...] if inverse else self.rapidity[...]
        cosh, sinh = jnp.cosh(rapidity), jnp.sinh(rapidity)
        divisor = cosh + sinh * points[-1]
        images = jnp.concatenate([points[:-1], sinh + cosh * points[-1:]]) / divisor
        return images, -self.exponent * jnp.log(divisor)


def build_boost(config, exponent=2):
    return manifolds.Flow(manifolds.Uniform(manifolds.Sphere(2)), Boost(exponent))


def compute_energy(point):
    return -2 * point[-1]


def compute_reverse_loss(model, target, batch, progress):
    points, log_q = target.draw_points(model, batch.streams)
    return log_q + target.compute_action(points)


def compute_strength_loss(model, target, batch, progress):
    return -model.parameters["strength"]
