"""A gauge-equivariant flow for 2D U(1), which transforms plaquettes by Möbius maps."""

import jax.numpy as jnp
from flax import nnx

from gauge.groups import U1
from gauge.lattice import Links
from lattice_flows import Config
from lattice_flows.models import blocks


class PlaquetteLayer(nnx.Module):
    """Applies the Möbius map of `harmonic` times the angle to every plaquette but the last."""

    def __init__(self, harmonic: int) -> None:
        self.harmonic, self.strength = harmonic, nnx.Param(jnp.zeros(()))

    def transform_links(self, links: Links, *, inverse: bool) -> tuple[Links, jnp.ndarray]:
        # A U(1) field holds angles, with the shape [1, x, y, batch].
        angles = self.harmonic * blocks.compute_plaquette_field(U1, links, 0, 1)
        is_active = jnp.ones_like(angles).at[:, -1, -1].set(0)
        radius = is_active * jnp.tanh(self.strength[...]) * (-1 if inverse else 1)

        real, imag = 1 + radius * jnp.cos(angles), radius * jnp.sin(angles)
        shifts = -2 / self.harmonic * jnp.arctan(imag / real)
        log_det = jnp.log((1 - radius**2) / (real**2 + imag**2)).sum(axis=(0, 1, 2))

        # These changes of the links add `shifts` to the plaquettes, and the last one absorbs
        # their sum. They are gauge invariant, so the layer is equivariant.
        row_sums = shifts.sum(axis=1)
        x_links = links[0].at[:, -1].add(row_sums - row_sums.cumsum(axis=1))
        y_links = links[1] + shifts.cumsum(axis=1) - shifts
        return (x_links, y_links), log_det


def build_model(config: Config, depth: int = 2) -> blocks.LinkFlow:
    """Return `depth` repetitions of three layers, on top of the Haar measure."""
    layers = [PlaquetteLayer(harmonic) for harmonic in [3, 2, 1] * depth]
    return blocks.LinkFlow(blocks.HaarModel(U1), layers)
