"""The plaquette weights that a config describes."""

from gauge.lattice import list_planes
from gauge.plaquette_weights import PlaquetteWeights
from lattice_flows.config.theory import Theory


def build_plaquette_weights(theory: Theory) -> PlaquetteWeights:
    """Return the twists, the boundary and the anisotropy of `theory`."""
    fractions, is_open = theory.twist_fractions, theory.boundary == "open"
    twists = tuple(fractions.get(plane, 0.0) for plane in list_planes(len(theory.lattice)))
    return PlaquetteWeights(theory.anisotropy, twists if fractions else (), is_open)
