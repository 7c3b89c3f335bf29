"""Directional distributions, as the bases of flows and as targets.

Densities are with respect to the uniform measure of total 1. Each distribution is a Flax module
whose `nnx.Param`s are unconstrained, and its constructor accepts traced arguments. Parameters that
are NumPy arrays are processed in float64, whatever the precision of JAX.
"""

from lattice_flows.manifolds.distributions.base import (
    Distribution,
    Mixture,
    Uniform,
    sample_open_uniforms,
)
from lattice_flows.manifolds.distributions.normals import ProjectedNormal, WrappedNormal
from lattice_flows.manifolds.distributions.von_mises import VonMises, VonMisesFisher

__all__ = [
    "Distribution",
    "Mixture",
    "ProjectedNormal",
    "Uniform",
    "VonMises",
    "VonMisesFisher",
    "WrappedNormal",
    "sample_open_uniforms",
]
