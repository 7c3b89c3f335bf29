"""The pushforward of a base distribution under a bijection."""

import jax
import numpy as np
from flax import nnx
from jax import Array

from lattice_flows.manifolds.bijection import Bijection
from lattice_flows.manifolds.distributions import Distribution, sample_open_uniforms


class _ConstantBase:
    """A copy of `distribution` that is no pytree, so its parameters are neither trained nor saved.

    Equal parameters compare equal, so that flows on equal bases share compiled functions.
    """

    def __init__(self, distribution: Distribution) -> None:
        leaves, structure = jax.tree.flatten(distribution)
        self.distribution: Distribution = jax.tree.unflatten(structure, leaves)
        self._key = (
            structure,
            *(
                (leaf.shape, leaf.tobytes())
                if isinstance(leaf, np.ndarray | np.generic)
                else id(leaf)
                for leaf in leaves
            ),
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ConstantBase) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key[1:])


class Flow(nnx.Module):
    """The density q(f(z)) = base(z) / |det f′(z)| on a torus or sphere, with f = `bijection`.

    Densities are with respect to the uniform measure of total 1. The parameters of `base` are
    among the flow's only if `train_base` is set.
    """

    def __init__(self, base: Distribution, bijection: Bijection, train_base: bool = False) -> None:
        self.source, self.bijection = base if train_base else _ConstantBase(base), bijection

    @property
    def base(self) -> Distribution:
        """The distribution of z."""
        return self.source.distribution if isinstance(self.source, _ConstantBase) else self.source

    @property
    def uniform_count(self) -> int:
        """The number of uniform variates per point."""
        return self.base.uniform_count

    def transform_uniforms(self, uniforms: Array) -> tuple[Array, Array]:
        """Map `uniforms` `[uniform_count, ...]` in (0, 1) to points and their log q `[...]`."""
        base_points = self.base.transform_uniforms(uniforms)
        points, log_det = self.bijection.forward(base_points)
        return points, self.base.log_density(base_points) - log_det

    def sample(self, key: Array, shape: tuple[int, ...] = ()) -> tuple[Array, Array]:
        """Return points `[coordinate, *shape]` and their log q, drawn with the JAX random `key`."""
        return self.transform_uniforms(sample_open_uniforms(key, (self.uniform_count, *shape)))

    def log_density(self, points: Array) -> Array:
        """Return log q `[...]` at `points` `[coordinate, ...]`."""
        base_points, log_det = self.bijection.inverse(points)
        return self.base.log_density(base_points) + log_det
