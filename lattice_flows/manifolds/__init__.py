"""Flows on intervals, circles, tori and spheres. Coordinates come first, batch axes last."""

from lattice_flows.manifolds.bijection import Bijection, Stack
from lattice_flows.manifolds.distributions import (
    Distribution,
    Mixture,
    ProjectedNormal,
    Uniform,
    VonMises,
    VonMisesFisher,
    WrappedNormal,
)
from lattice_flows.manifolds.exponential import ExponentialMap
from lattice_flows.manifolds.flow import Flow
from lattice_flows.manifolds.mixtures import MobiusMixture, ProjectionMixture
from lattice_flows.manifolds.potentials import Polynomial, Radial
from lattice_flows.manifolds.scalar import ScalarMap
from lattice_flows.manifolds.spaces import Sphere, Torus
from lattice_flows.manifolds.sphere import RecursiveSphere
from lattice_flows.manifolds.spline import Spline
from lattice_flows.manifolds.torus import AutoregressiveTorus, CouplingTorus

__all__ = [
    "AutoregressiveTorus",
    "Bijection",
    "CouplingTorus",
    "Distribution",
    "ExponentialMap",
    "Flow",
    "Mixture",
    "MobiusMixture",
    "Polynomial",
    "ProjectedNormal",
    "ProjectionMixture",
    "Radial",
    "RecursiveSphere",
    "ScalarMap",
    "Sphere",
    "Spline",
    "Stack",
    "Torus",
    "Uniform",
    "VonMises",
    "VonMisesFisher",
    "WrappedNormal",
]
