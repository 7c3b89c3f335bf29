"""The flow of link fields in any dimension and for any action."""

import math

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from gauge.groups import Group
from gauge.lattice import Links, get_lattice
from gauge.random_streams import RandomStreams
from lattice_flows.limits import MAX_COUPLING_LAYER_LINKS
from lattice_flows.manifolds.quantiles import DerivedTable
from lattice_flows.models.coupling_layers import CouplingLayers, LayerStrength
from lattice_flows.models.plaquette_flow import PlaquetteFlow
from lattice_flows.models.twists import TwistMixture


class HaarModel(nnx.Module):
    """The `Model` of independent Haar-distributed links of `group`, with log q = 0."""

    def __init__(self, group: Group) -> None:
        self.group = group

    def sample_links(self, streams: RandomStreams, lattice: tuple[int, ...]) -> tuple[Links, Array]:
        uniforms = streams.sample_uniform((self.group.dimension, len(lattice), *lattice))
        links = tuple(jnp.moveaxis(self.group.transform_uniforms(uniforms), -len(lattice) - 2, 0))
        return links, self.compute_log_q(links)

    def compute_log_q(self, links: Links) -> Array:
        return jnp.zeros(links[0].shape[-1])


class CouplingFlow(nnx.Module):
    """The `Model` that applies `coupling_layers`, at `strength`, to samples of `base`.

    `base` is the Haar measure, or in 2D the plaquette flow. With `twist_mixture`, the density is a
    mixture of that flow's twisted images.
    """

    def __init__(
        self,
        base: HaarModel | PlaquetteFlow,
        coupling_layers: CouplingLayers,
        strength: float,
        twist_mixture: TwistMixture | None = None,
    ) -> None:
        self.group, self.base, self.coupling_layers = base.group, base, coupling_layers
        self._strength, self._is_identity = DerivedTable(np.array(strength, float)), not strength
        self.twist_mixture = twist_mixture

    @property
    def strength(self) -> LayerStrength:
        """The strength of the transform and of the smearing, which are equal."""
        return LayerStrength(self._strength.get_value(), self._strength.get_value())

    def sample_links(self, streams: RandomStreams, lattice: tuple[int, ...]) -> tuple[Links, Array]:
        links, log_q = self.base.sample_links(streams, lattice)
        if self._should_skip_layers(links):
            return links, log_q
        links, log_det = self.coupling_layers.transform_links(links, self.strength)
        if self.twist_mixture is None:
            return links, log_q - log_det
        return self.twist_mixture.sample_twist(
            streams, links, log_q - log_det, self._compute_untwisted_log_q
        )

    def compute_log_q(self, links: Links) -> Array:
        if self._should_skip_layers(links):
            return self.base.compute_log_q(links)
        if self.twist_mixture is None:
            return self._compute_untwisted_log_q(links)
        return self.twist_mixture.compute_log_density(links, self._compute_untwisted_log_q)

    def _should_skip_layers(self, links: Links) -> bool:
        """Layers of strength 0 are the identity, so they impose no limit on the lattice."""
        link_count = len(links) * math.prod(get_lattice(links))
        return self._is_identity and link_count > MAX_COUPLING_LAYER_LINKS

    def _compute_untwisted_log_q(self, links: Links) -> Array:
        links, log_det = self.coupling_layers.transform_links(links, self.strength, inverse=True)
        return self.base.compute_log_q(links) + log_det
