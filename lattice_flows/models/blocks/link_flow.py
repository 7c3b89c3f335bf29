"""A sequence of layers on a base distribution of link fields."""

from collections.abc import Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from gauge.compiler import insert_fusion_barrier
from gauge.lattice import Links
from gauge.random_streams import RandomStreams
from lattice_flows.models.model import Model


class LinkLayer(Protocol):
    """A bijection of link fields, as a Flax module or any other pytree."""

    def transform_links(self, links: Links, *, inverse: bool) -> tuple[Links, Array]:
        """Return the image of `links`, or their preimage, and that map's log |det| `[batch]`."""


class LinkFlow(nnx.Module):
    """The `Model` with q(f(U)) = base(U) / |det f′(U)|, where f applies `layers` in order.

    If the layers repeat a pattern of equal structures, one repetition is compiled and scanned.
    """

    def __init__(self, base: Model, layers: Sequence[LinkLayer]) -> None:
        self.base, self.layers = nnx.data(base), nnx.data(list(layers))

    def sample_links(self, streams: RandomStreams, lattice: tuple[int, ...]) -> tuple[Links, Array]:
        links, log_q = self.base.sample_links(streams, lattice)
        links, log_det = self.transform_links(links, inverse=False)
        return links, log_q - log_det

    def compute_log_q(self, links: Links) -> Array:
        links, log_det = self.transform_links(links, inverse=True)
        return self.base.compute_log_q(links) + log_det

    def transform_links(self, links: Links, *, inverse: bool) -> tuple[Links, Array]:
        """Apply all layers, as a `LinkLayer` does."""

        def apply_layers(links: Links, layers: Sequence[LinkLayer]) -> tuple[Links, Array]:
            total = jnp.zeros(links[0].shape[-1])
            for layer in layers[:: -1 if inverse else 1]:
                links, log_det = layer.transform_links(links, inverse=inverse)
                links, total = insert_fusion_barrier((tuple(links), total + log_det))
            return links, total

        layers = self.layers
        if (period := _find_period(layers)) == len(layers):
            return apply_layers(links, layers)
        repetitions = (layers[start : start + period] for start in range(0, len(layers), period))
        stacked = jax.tree.map(lambda *arrays: jnp.stack(arrays), *repetitions)
        links, log_dets = jax.lax.scan(apply_layers, tuple(links), stacked, reverse=inverse)
        return links, log_dets.sum(axis=0)


def _find_period(layers: list[Any]) -> int:
    """Return the length of the shortest pattern that `layers` repeats with other real values."""
    dtypes = {str(getattr(leaf, "dtype", None)) for leaf in jax.tree.leaves(layers)}
    if not (dtypes and dtypes <= {"float32", "float64"}):
        return len(layers)
    keys = [
        (jax.tree.structure(each), list(map(jnp.shape, jax.tree.leaves(each)))) for each in layers
    ]
    return next(n for n in range(1, len(keys) + 1) if keys == keys[:n] * (len(keys) // n))
