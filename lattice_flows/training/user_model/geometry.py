"""The manifolds on which models are verified: link fields, tori and spheres."""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.scipy.special import ndtri
from jax.scipy.stats import norm

from gauge import trig
from gauge.groups import Group
from gauge.lattice import Links, apply_gauge_transformation, compute_plaquette_field
from gauge.random_streams import RandomStreams
from lattice_flows.manifolds.distributions import Distribution
from lattice_flows.manifolds.flow import Flow
from lattice_flows.manifolds.spaces import Space, Torus
from lattice_flows.models.blocks import LinkFlow
from lattice_flows.models.coupling_flow import CouplingFlow, HaarModel
from lattice_flows.models.coupling_layers import CouplingLayers
from lattice_flows.models.fermions.flow import FermionFlow
from lattice_flows.models.plaquette_flow import PlaquetteFlow
from lattice_flows.training.user_model.adapters import UserModel

_MAX_FEATURE_COORDINATES = 8


@dataclass(frozen=True)
class LinkGeometry:
    """The link fields of `group` on `lattice`, with the metric Re tr X†Y on each link."""

    group: Group
    lattice: tuple[int, ...]

    def __str__(self) -> str:
        return f"the lattice {list(self.lattice)}"

    @property
    def dimension(self) -> int:
        return self.group.dimension * len(self.lattice) * math.prod(self.lattice)

    @property
    def coordinate_count(self) -> int:
        """The length of a direction for `project_displacement`."""
        return self.dimension

    @property
    def gauge_dimension(self) -> int:
        """That of the gauge transformations which are the identity at the first site."""
        return self.group.dimension * (math.prod(self.lattice) - 1)

    @property
    def log_volume(self) -> float:
        """Vol SU(N) = √N (2π)^((dimension + rank) / 2) / ∏ k!, k < N. A torus has no divisor."""
        group = self.group
        volume = math.sqrt(group.colour_count) * trig.TAU ** ((group.dimension + group.rank) / 2)
        if not group.is_abelian:
            volume /= math.prod(map(math.factorial, range(group.colour_count)))
        return math.log(volume) * self.dimension / group.dimension

    def draw_points(self, model: Any, streams: RandomStreams) -> tuple[Links, Array]:
        """Return one sample of `model` per stream, and its log q."""
        return model.sample_links(streams, self.lattice)

    def draw_jacobian_points(self, model: Any, streams: RandomStreams) -> tuple[Links, Array]:
        """As `draw_points`, but the Haar measure replaces a `LinkFlow`'s built-in base."""
        if get_built_in_base(model) is None:
            return self.draw_points(model, streams)
        with model.enter_user_code("its layers") as flow:
            links, log_det = flow.transform_links(
                self.sample_uniform_points(streams), inverse=False
            )
        return links, -log_det

    def compute_log_q(self, model: Any, points: Links) -> Array:
        """Return log q `[batch]` of `model` at `points`."""
        return model.compute_log_q(points)

    def sample_uniform_points(self, streams: RandomStreams) -> Links:
        """Return one Haar-distributed field per stream."""
        return HaarModel(self.group).sample_links(streams, self.lattice)[0]

    def project_points(self, points: Links) -> tuple[Links, Array]:
        """Return the nearest fields of the group, and their distances `[batch]` from `points`."""
        projected = tuple(map(self.group.project_to_group, points))
        errors = jnp.stack(
            [
                abs(self.group.convert_to_matrix(first) - self.group.convert_to_matrix(second))
                for first, second in zip(points, projected, strict=True)
            ]
        )
        return projected, errors.reshape(-1, errors.shape[-1]).max(axis=0)

    def transform_gauge(self, points: Links, uniforms: Array) -> Links:
        """Apply the Haar-distributed transformation of `uniforms` `[gauge_dimension, batch]`."""
        group, batch_size = self.group, uniforms.shape[-1]
        elements = group.transform_uniforms(uniforms.reshape(group.dimension, -1, batch_size))
        elements = jnp.concatenate([group.build_identity((1, batch_size)), elements], axis=-2)
        transformation = elements.reshape(*elements.shape[:-2], *self.lattice, batch_size)
        return apply_gauge_transformation(group, points, transformation)

    def project_displacement(self, points: Links, directions: Array) -> Array:
        """Return a scalar whose differential is ⟨dU U†, X⟩, for the X with `directions`.

        `directions` `[coordinate_count, batch]` are coordinates in an orthonormal basis.
        """
        group, links = self.group, jnp.stack(points, -len(points) - 2)
        ratio = group.multiply_elements(links, group.invert_element(stop_gradient(links)))
        shape = group.dimension, len(points), *self.lattice, -1
        return group.compute_inner_product(
            group.build_algebra_element(directions.reshape(shape)),
            group.project_to_algebra(group.convert_to_matrix(ratio)),
        ).sum()

    def compute_features(self, points: Links) -> Array:
        """Return gauge-invariant test functions `[feature, batch]`, with values in [-1, 1]."""
        traces = self.group.compute_trace(compute_plaquette_field(self.group, points, 0, 1))
        traces = traces.reshape(-1, traces.shape[-1])
        return jnp.tanh(traces.sum(axis=0, keepdims=True) / math.sqrt(len(traces)))


@dataclass(frozen=True)
class SpaceGeometry:
    """The torus or sphere `space`, with the members of `LinkGeometry`."""

    space: Space
    gauge_dimension = 0

    def __str__(self) -> str:
        return f"the {type(self.space).__name__.lower()} of dim {self.space.dim}"

    @property
    def dimension(self) -> int:
        return self.space.dim

    @property
    def coordinate_count(self) -> int:
        return self.space.size

    @property
    def log_volume(self) -> float:
        size = self.space.size
        if isinstance(self.space, Torus):
            return size * math.log(trig.TAU)
        return math.log(2) + size / 2 * math.log(math.pi) - math.lgamma(size / 2)

    def draw_points(self, model: Any, streams: RandomStreams) -> tuple[Array, Array]:
        return model.transform_uniforms(streams.sample_uniform((model.uniform_count,)))

    def draw_jacobian_points(self, model: Any, streams: RandomStreams) -> tuple[Array, Array]:
        """As `draw_points`, but a `Flow`'s built-in base is replaced by a one-to-one sampler."""
        if get_built_in_base(model) is None:
            return self.draw_points(model, streams)
        base_points, log_q = self._sample_chart(streams.sample_uniform((self.dimension,)))
        with model.enter_user_code("its bijection") as flow:
            points, log_det = flow.bijection.forward(base_points)
        return points, log_q - log_det

    def _sample_chart(self, uniforms: Array) -> tuple[Array, Array | float]:
        """Return uniform angles, or the inverse stereographic projection of a normal vector."""
        if isinstance(self.space, Torus):
            return self.space.transform_uniforms(uniforms), 0.0
        scale = self.dimension**-0.5
        plane_points = scale * ndtri(uniforms)
        stretch = 2 / (1 + (plane_points**2).sum(axis=0))
        log_q = norm.logpdf(plane_points, scale=scale).sum(axis=0) + self.log_volume
        points = jnp.concatenate([stretch * plane_points, stretch[None] - 1])
        return points, log_q - self.dimension * jnp.log(stretch)

    def compute_log_q(self, model: Any, points: Array) -> Array:
        return model.log_density(points)

    def sample_uniform_points(self, streams: RandomStreams) -> Array:
        return self.space.transform_uniforms(streams.sample_uniform((self.space.uniform_count,)))

    def project_points(self, points: Array) -> tuple[Array, Array]:
        if isinstance(self.space, Torus):
            return points, abs(points - points % trig.TAU).max(axis=0) % trig.TAU
        norms = jnp.linalg.norm(points, axis=0)
        return points / norms, abs(norms - 1)

    def transform_gauge(self, points: Array, uniforms: Array) -> Array:
        return points

    def project_displacement(self, points: Array, directions: Array) -> Array:
        return (points * directions).sum()

    def compute_features(self, points: Array) -> Array:
        points = points[:_MAX_FEATURE_COORDINATES]
        if isinstance(self.space, Torus):
            return jnp.concatenate([jnp.cos(points), jnp.sin(points)])
        return jnp.concatenate([points, points**2])


Geometry = LinkGeometry | SpaceGeometry


def get_built_in_base(model: Any) -> Any:
    """Return the base of a user's `Flow` or `LinkFlow` if it is built in, or else None."""
    flow: Any = model.unwrap_model() if isinstance(model, UserModel) else None
    return flow.base if type(flow) in (Flow, LinkFlow) and is_built_in(flow.base) else None


def is_built_in(density: Any) -> bool:
    """Whether `density` is a distribution or a link model of this package, whose tests cover it."""
    if type(density) is CouplingFlow:
        return type(density.coupling_layers) is CouplingLayers and is_built_in(density.base)
    if isinstance(density, Distribution) and type(density).__module__.startswith("lattice_flows."):
        return all(map(is_built_in, getattr(density, "components", ())))
    return type(density) in (HaarModel, PlaquetteFlow, FermionFlow)
