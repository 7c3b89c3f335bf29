"""The flow of one plaquette: it transforms the conjugacy class, with uniform eigenvectors."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.tree_util import Partial

from gauge import trig
from gauge.actions.plaquette_polynomial import PlaquetteCoupling, compute_class_action
from gauge.groups import SU2, SU3, Group
from lattice_flows.manifolds.coordinates import CIRCLE, S3_POLAR, compute_safe_log
from lattice_flows.manifolds.fitted import FittedFlow
from lattice_flows.manifolds.kinds import FlowConfig
from lattice_flows.manifolds.tabulated import TabulatedFlow

_NODE_COUNTS_BY_RANK = {1: 256, 2: 36}


class ClassFlow(nnx.Module):
    """A density on `group` that depends only on the conjugacy class.

    It is a circle flow for U(1), a flow of the first height of S³ for SU(2), and an autoregressive
    torus flow for diagonal SU(3) and for the eigenvalues of SU(3). A spline flow uses only `table`.
    For any other flow, `table` gives the Haar measure, which is the base of `fitted`.
    """

    def __init__(self, group: Group, flow_config: FlowConfig) -> None:
        self.group, circular = group, group.is_abelian
        self.table = TabulatedFlow(group.rank, circular=circular)
        scalar_map = flow_config.build_fitted_map(circular=circular)
        self.fitted = FittedFlow(group.rank, scalar_map, circular=circular) if scalar_map else None

    def fit_boltzmann_factor(self, beta: PlaquetteCoupling) -> None:
        """Fit the flow by quadrature to the Boltzmann factor, such as exp(`beta` Re tr U / N)."""
        log_density = _compile_class_log_density(self.group)
        beta = beta if isinstance(beta, np.ndarray) else float(beta)
        if self.fitted is None:
            self.table.fit_density(Partial(log_density, beta))
            return
        # The table first gives the quadrature nodes, at beta / 2 so that they cover the tails.
        self.table.fit_density(Partial(log_density, beta / 2))
        nodes, log_weights = self.table.build_quadrature(_NODE_COUNTS_BY_RANK[self.group.rank])
        log_p = log_density(beta, nodes)
        masses = jax.nn.softmax(log_p + log_weights)
        log_p -= jax.nn.logsumexp(log_p + log_weights)
        self.table.fit_density(Partial(log_density, 0.0))
        self.fitted.fit_density(nodes, masses, log_p, Partial(log_density, 0.0))

    def transform_uniforms(self, uniforms: Array) -> tuple[Array, Array]:
        """Map `uniforms` `[group.dimension, ...]` to elements `[*element, ...]` and their log q."""
        cell_point, log_det = self.table.forward(uniforms[: self.group.rank])
        if self.fitted is not None:
            cell_point, fitted_log_det = self.fitted.forward(cell_point)
            log_det += fitted_log_det
        angles, log_haar = convert_to_class_angles(self.group, cell_point)
        return self.group.sample_conjugacy_class(
            angles, uniforms[self.group.rank :]
        ), -log_det - log_haar

    def compute_log_q(self, element: Array) -> Array:
        """Return log q `[...]` of `element` `[*element, ...]`, with respect to the Haar measure."""
        cell_point = convert_to_cell_point(self.group, self.group.diagonalise_element(element)[0])
        base_point, log_det = (
            (cell_point, 0) if self.fitted is None else self.fitted.inverse(cell_point)
        )
        return (
            self.table.inverse(base_point)[1]
            + log_det
            - convert_to_class_angles(self.group, cell_point)[1]
        )


@functools.cache
def _compile_class_log_density(group: Group) -> Callable[[PlaquetteCoupling, Array], Array]:
    @jax.jit
    def compute_log_density(beta: PlaquetteCoupling, cell_point: Array) -> Array:
        angles, log_haar = convert_to_class_angles(group, cell_point)
        if jnp.ndim(beta):
            return log_haar - compute_class_action(group, beta, angles)
        return beta * group.compute_class_trace(angles) + log_haar

    return compute_log_density


def convert_to_class_angles(group: Group, cell_point: Array) -> tuple[Array, Array | float]:
    """Return the class angles at `cell_point` `[rank, ...]` in [0, 1], and the log Haar density."""
    if group == SU2:
        angles = S3_POLAR.convert_to_angle(cell_point)
        return angles, S3_POLAR.compute_log_measure(angles[0])
    if group == SU3:
        # One of the torus's six Weyl cells, so that the Vandermonde zeros lie on the cube's faces.
        spread = trig.TAU * cell_point[0]
        upper, lower = spread * cell_point[1], spread * (1 - cell_point[1])
        sines = trig.sin(upper / 2) * trig.sin(lower / 2) * trig.sin(spread / 2)
        return jnp.stack([upper + spread, lower - upper]) / 3, compute_safe_log(
            64 / 3 * cell_point[0] * sines**2
        )
    return CIRCLE.convert_to_angle(cell_point), 0.0


def convert_to_cell_point(group: Group, angles: Array) -> Array:
    if group == SU2:
        return S3_POLAR.convert_to_unit(jnp.abs(angles))
    if group == SU3:
        phases = group.compute_shortest_eigenphases(angles)
        highest, lowest = phases.max(axis=0), phases.min(axis=0)
        upper_fraction = (2 * highest + lowest) / jnp.maximum(highest - lowest, 1e-200)
        return jnp.clip(jnp.stack([(highest - lowest) / trig.TAU, upper_fraction]), 0, 1)
    return CIRCLE.convert_to_unit(angles)
