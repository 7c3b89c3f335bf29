"""Building blocks for flows on link fields. Element axes come first, and the batch axis last."""

from gauge.lattice import compute_plaquette_field
from lattice_flows.manifolds.conditioner import Conditioner
from lattice_flows.models.blocks.coupling import EquivariantCoupling, count_parameters
from lattice_flows.models.blocks.link_flow import LinkFlow
from lattice_flows.models.blocks.loops import (
    compute_frozen_features,
    compute_path_product,
    compute_staples,
    count_features,
)
from lattice_flows.models.blocks.masks import LinkMask, build_checkerboard_masks, build_stripe_masks
from lattice_flows.models.coupling_flow import HaarModel

__all__ = [
    "Conditioner",
    "EquivariantCoupling",
    "HaarModel",
    "LinkFlow",
    "LinkMask",
    "build_checkerboard_masks",
    "build_stripe_masks",
    "compute_frozen_features",
    "compute_path_product",
    "compute_plaquette_field",
    "compute_staples",
    "count_features",
    "count_parameters",
]
