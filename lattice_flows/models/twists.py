"""A mixture of a flow's images under `apply_twist`, for actions that rectangles dominate.

Such an action has several minima, and a flow that is trained on KL(q‖p) may cover only one.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.scipy.special import logsumexp

from gauge.compiler import insert_fusion_barrier
from gauge.groups import Group
from gauge.lattice import Links, get_lattice, list_planes
from gauge.random_streams import RandomStreams
from gauge.sectors import apply_twist, list_centre_angles
from lattice_flows.manifolds.quantiles import DerivedTable

LogDensity = Callable[[Links], Array]

# An underestimate, since overweighting a rare image costs less than underweighting it.
_TYPICAL_PLAQUETTE = 0.5
# Twists are skipped if no image has a larger log weight, relative to the identity's.
_MIN_LOG_WEIGHT = -14
# The base flow numbers its branches by lattice coordinates, which are smaller.
_STREAM_BRANCH = 1 << 30
# In 2D the abelian symmetry is continuous, and the flow has to cover the gaps between images.
_ORDERS_IN_2D = {"u1": 8, "su3-diag": 4}


def select_twist_order(group: Group, dimension_count: int) -> int:
    """Return the `order` for `list_centre_angles`. Each image costs one more pass of the flow."""
    order = max(group.colour_count, 2)
    return _ORDERS_IN_2D.get(group.name, order) if dimension_count == 2 else order


class TwistMixture(nnx.Module):
    """q(U) = Σ_z π(z) q₀(U twisted by 1/z), where π follows the action that a twist adds.

    `plaquette_beta` is β times the action's coefficient of plaquettes. At 0, π is uniform.
    """

    def __init__(self, group: Group, order: int, plaquette_beta: float) -> None:
        self.group, self.order = group, order
        self._plaquette_beta = DerivedTable(np.array(plaquette_beta, float))

    def sample_twist(
        self, streams: RandomStreams, links: Links, log_q: Array, compute_log_q: LogDensity
    ) -> tuple[Links, Array]:
        """Twist draws of q₀ by z ~ π. `log_q` is `compute_log_q(links)`, their log q₀."""
        angles, twist_count, log_normalisation = self._select_twists(links)
        probabilities = jnp.exp(self._compute_log_weight(links, angles) - log_normalisation)
        uniforms = streams.sample_uniform(branch=_STREAM_BRANCH)
        indices = (uniforms > jnp.cumsum(probabilities)[:-1, None]).sum(axis=0)
        selected = jnp.asarray(angles)[:, jnp.minimum(indices, twist_count - 1)]
        # The term z of q at the twisted field is q₀ at `links` twisted by `selected` / z.
        image_log_q = self._evaluate_images(links, angles[:, 1:], twist_count - 1, compute_log_q)
        log_weights = self._compute_log_weight(links, selected[:, None] - angles[..., None])
        terms = log_weights + jnp.concatenate([log_q[None], image_log_q])
        twisted = insert_fusion_barrier(apply_twist(self.group, links, selected))
        return twisted, logsumexp(terms, axis=0) - log_normalisation

    def compute_log_density(self, links: Links, compute_log_q: LogDensity) -> Array:
        """Return log q `[configuration]` of `links`, where `compute_log_q` gives log q₀."""
        angles, twist_count, log_normalisation = self._select_twists(links)
        image_log_q = self._evaluate_images(links, -angles, twist_count, compute_log_q)
        terms = self._compute_log_weight(links, angles)[:, None] + image_log_q
        return logsumexp(terms, axis=0) - log_normalisation

    def _select_twists(self, links: Links) -> tuple[np.ndarray, Array, Array]:
        """Return all angles `[angle, twist]`, the number in use, and their total log weight.

        Either all twists are in use, or only the first, which is the identity.
        """
        angles = list_centre_angles(self.group, self.order)
        log_weights = self._compute_log_weight(links, angles)
        is_skipped = log_weights[1:].max() < _MIN_LOG_WEIGHT
        return (
            angles,
            jnp.where(is_skipped, 1, len(log_weights)),
            jnp.where(is_skipped, log_weights[0], logsumexp(log_weights)),
        )

    def _compute_log_weight(self, links: Links, angles: Array | np.ndarray) -> Array:
        """Return log π + constant, for `angles` `[angle, …]`: minus the action of the twist."""
        plaquette_count = math.prod(get_lattice(links)) * len(list_planes(len(links)))
        cost = _TYPICAL_PLAQUETTE * self._plaquette_beta.get_value() * plaquette_count
        return cost * (self.group.compute_class_trace(jnp.asarray(angles)) - 1)

    def _evaluate_images(
        self, links: Links, angles: np.ndarray, twist_count: Array, compute_log_q: LogDensity
    ) -> Array:
        """Return log q₀ `[twist, configuration]` of `links` twisted by each column of `angles`.

        Rows from `twist_count` on are -inf, and cost nothing.
        """

        def evaluate_image(index: Array, log_q: Array) -> Array:
            image = apply_twist(self.group, links, jnp.asarray(angles)[:, index, None])
            return log_q.at[index].set(compute_log_q(insert_fusion_barrier(image)))

        # A loop with a traced bound would have no reverse-mode derivative.
        def visit_image(index: Array, log_q: Array) -> Array:
            return jax.lax.cond(index < twist_count, evaluate_image, lambda _, x: x, index, log_q)

        log_q = jnp.full((angles.shape[1], links[0].shape[-1]), -jnp.inf)
        return jax.lax.fori_loop(0, angles.shape[1], visit_image, log_q)
