"""The interface of distributions, the uniform distribution, and mixtures."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from numpy.typing import ArrayLike

from lattice_flows.manifolds.spaces import Space
from lattice_flows.manifolds.validation import (
    broadcast_parameter,
    get_namespace,
    require_values,
    validate_points,
)


class Distribution(ABC):
    """A normalised distribution on `space`, sampled by transforming uniform variates."""

    space: Space
    uniform_count: int
    """The number of uniform variates per point."""

    @abstractmethod
    def transform_uniforms(self, uniforms: Array) -> Array:
        """Map `uniforms` `[uniform_count, ...]` in (0, 1) to points `[coordinate, ...]`."""

    @abstractmethod
    def log_density(self, points: Array) -> Array:
        """Return the log density `[...]` at `points` `[coordinate, ...]`."""

    def sample(self, key: Array, shape: int | tuple[int, ...] = ()) -> Array:
        """Return points `[coordinate, *shape]`, drawn with the JAX random `key`."""
        return self.transform_uniforms(
            sample_open_uniforms(key, (self.uniform_count, *np.atleast_1d(shape).tolist()))
        )

    def energy(self, point: Array) -> Array:
        """Return -log_density(`point`). As the energy of a `[target]`, it has log Z = 0."""
        return -self.log_density(point)


class Uniform(Distribution, nnx.Module):
    """The uniform distribution on `space`, with density 1."""

    def __init__(self, space: Space) -> None:
        if not isinstance(space, Space) or space.dim < 1:
            raise ValueError(
                f"space must be Sphere(dim) or Torus(dim) with dim >= 1, got {space!r}"
            )
        self.space, self.uniform_count = space, space.uniform_count

    def transform_uniforms(self, uniforms: Array) -> Array:
        return self.space.transform_uniforms(uniforms)

    def log_density(self, points: Array) -> Array:
        return jnp.zeros(validate_points(self.space, points).shape[1:])


class Mixture(Distribution, nnx.Module):
    """The density Σ_k w_k p_k of `components` on one space, with w = `weights` normalised to 1.

    The choice of a component is discrete, so samples have no gradient in the weights.
    """

    def __init__(self, components: Sequence[Distribution], weights: ArrayLike = 1.0) -> None:
        components = tuple(components) if np.iterable(components) else ()
        if not all(isinstance(component, Distribution) for component in components):
            raise ValueError("components must be a list of distributions")
        if len({component.space for component in components}) != 1:
            raise ValueError(
                "components must be a list of one or more distributions, all on one space"
            )
        raw_weights = broadcast_parameter("weights", weights, len(components))
        require_values("weights", raw_weights, raw_weights > 0, "positive")
        self.components = nnx.List(components)
        self.logits = nnx.Param(get_namespace(raw_weights).log(raw_weights))
        self.space = components[0].space
        self.uniform_count = 1 + max(component.uniform_count for component in components)

    @property
    def weights(self) -> Any:
        """softmax(`logits`), `[component]`."""
        xp = get_namespace(logits := self.logits.get_value())
        return xp.exp(logits - compute_log_sum(logits))

    def transform_uniforms(self, uniforms: Array) -> Array:
        thresholds = reshape_to_column(self.weights.cumsum()[:-1], uniforms)
        indices = (thresholds < uniforms[0]).sum(axis=0)
        samples = [
            component.transform_uniforms(uniforms[1 : 1 + component.uniform_count])
            for component in self.components
        ]
        return jnp.take_along_axis(jnp.stack(samples), indices[None, None], axis=0)[0]

    def log_density(self, points: Array) -> Array:
        terms = jnp.stack([component.log_density(points) for component in self.components])
        logits = self.logits.get_value()
        log_weights = reshape_to_column(logits - compute_log_sum(logits), terms)
        return jax.nn.logsumexp(terms + log_weights, axis=0)


def sample_open_uniforms(key: Array, shape: tuple[int, ...]) -> Array:
    """Return uniform variates of `shape` in the open interval (0, 1)."""
    # Replace 0 by the midpoint of the first grid cell. A smaller value would be an outlier in a
    # log.
    return jnp.maximum(jax.random.uniform(key, shape), jnp.finfo(jnp.result_type(float)).eps / 2)


def compute_log_sum(log_terms: Any) -> Any:
    """Return log Σ exp(`log_terms`) over the last axis, of a NumPy or JAX array."""
    xp, largest = get_namespace(log_terms), log_terms.max(axis=-1)
    return largest + xp.log(xp.exp(log_terms - largest[..., None]).sum(axis=-1))


def reshape_to_column(values: Any, reference: Array) -> Any:
    """Reshape `values` to `[n, 1, …]`, with as many axes as `reference`."""
    return values.reshape(values.size, *[1] * (reference.ndim - 1))
