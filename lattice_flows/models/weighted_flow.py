"""The plaquette flow with a twist or an open boundary. Neither changes its trained parameters."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array

from gauge import trig
from gauge.groups import Group
from gauge.lattice import Links, compute_cumulative_products, shift_field
from gauge.plaquette_weights import PlaquetteWeights
from gauge.random_streams import RandomStreams
from lattice_flows.models.model import Model
from lattice_flows.models.plaquette_flow import PlaquetteFlow

_PLANE = 0, 1


def adapt_model(model: Model, weights: PlaquetteWeights) -> Model:
    """Return the density with which `model` samples a theory that has `weights`.

    Only a `PlaquetteFlow` depends on them.
    """
    if not isinstance(model, PlaquetteFlow):
        return model
    if weights.is_open:
        return OpenPlaquetteFlow(model.group, model, weights)
    return TwistedPlaquetteFlow(model.group, model, weights) if weights.twists else model


@dataclass(frozen=True)
class _WeightedFlow:
    group: Group = field(metadata={"static": True})
    flow: PlaquetteFlow
    weights: PlaquetteWeights


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TwistedPlaquetteFlow(_WeightedFlow):
    """The plaquettes z_p U_p follow `flow`, and multiply to z A B A† B†.

    `flow` twists the plaquette at (L₀ - 1, L₁ - 1), which a translation moves to the origin.
    """

    def sample_links(self, streams: RandomStreams, lattice: tuple[int, ...]) -> tuple[Links, Array]:
        """Return one field per stream, and its log q `[configuration]`."""
        links, log_q = self.flow.sample_links(streams, lattice, self._twist_angle)
        return _shift_diagonally(links, -1), log_q

    def compute_log_q(self, links: Links) -> Array:
        """Return log q `[configuration]` of `links` in any gauge."""
        return self.flow.compute_log_q(_shift_diagonally(links, 1), self._twist_angle)

    @property
    def _twist_angle(self) -> Array:
        return trig.TAU * jnp.asarray(self.weights.twists[0])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class OpenPlaquetteFlow(_WeightedFlow):
    """The L₀ (L₁ - 1) plaquettes z_p U_p of a cylinder are independent, and follow `flow.bulk`.

    In the gauge U₁(x, y) = 1 for y < L₁ - 1, they are U₀(x, y) U₀(x, y + 1)†. The links U₀(x, 0)
    and U₁(x, L₁ - 1) are Haar-distributed.
    """

    def sample_links(self, streams: RandomStreams, lattice: tuple[int, ...]) -> tuple[Links, Array]:
        """Return one field per stream, and its log q `[configuration]`."""
        group, (length, height) = self.group, lattice
        uniforms = streams.sample_uniform((group.dimension, length, height + 1))
        plaquettes, log_q = self.flow.bulk.transform_uniforms(uniforms[:, :, 2:])
        first_links, last_links = jnp.split(group.transform_uniforms(uniforms[:, :, :2]), 2, -2)
        # U_p† = z_p (z_p U_p)†.
        inverses = self.weights.twist_loops(group, group.invert_element(plaquettes), _PLANE)
        products = compute_cumulative_products(group, group.invert_element(inverses), axis=-2)
        x_links = group.multiply_elements(group.invert_element(products), first_links)
        identity = group.build_identity((length, height - 1, len(streams.stream_indices)))
        return (x_links, jnp.concatenate([identity, last_links], -2)), log_q.sum(axis=(0, 1))

    def compute_log_q(self, links: Links) -> Array:
        """Return log q `[configuration]` of `links` in any gauge."""
        plaquettes = self.weights.compute_plaquette_field(self.group, links, _PLANE)
        return self.flow.bulk.compute_log_q(plaquettes[..., :-1, :]).sum(axis=(0, 1))


def _shift_diagonally(links: Links, step_count: int) -> Links:
    """Return `links` at x + (`step_count`, `step_count`)."""
    return tuple(
        shift_field(shift_field(link, 0, 2, step_count), 1, 2, step_count) for link in links
    )
