"""The serialised names in model files and checkpoints, decoupled from Python identifiers.

Each table maps an identifier to its serialised name. Renaming an identifier changes a key. The
values belong to the file format: they enter `model_hash`, and they order the optimiser's moments.
Attributes of different modules may share a serialised name.
"""

from collections.abc import Mapping
from typing import Any

import jax

Architecture = dict[str, Any]
"""The JSON values from which `build_model` rebuilds a model. Its keys are file format."""

MODULE_ATTRIBUTE_NAMES = {
    "angle": "angle",
    "angles": "angles",
    "base": "base",
    "biases": "biases",
    "bijection": "bijection",
    "bulk": "bulk",
    "centres": "centres",
    "charge_logits": "charge_logits",
    "charge_variance": "charge_variance",
    "coefficients": "coefficients",
    "conditioner": "conditioner",
    "conditioners": "conditioners",
    "coupling_layers": "couplings",
    "directions": "directions",
    "effective_betas": "couplings",
    "embedding": "embedding",
    "factors": "factors",
    "first": "first",
    "fitted": "fitted",
    "flow": "flow",
    "heights": "heights",
    "holonomies": "holonomies",
    "indices": "places",
    "kernels": "kernels",
    "layers": "layers",
    "log_excess_degrees": "log_excess_degrees",
    "log_precisions": "log_precisions",
    "log_screening": "log_screening",
    "logits": "logits",
    "mixing": "mixing",
    "mixture": "mixture",
    "modes": "modes",
    "offset": "offset",
    "offsets": "offsets",
    "order": "order",
    "potential_parameters": "field",
    "precisions": "precisions",
    "quantiles": "quantiles",
    "reflection_normal": "mirror",
    "second": "second",
    "separations": "separations",
    "shears": "shears",
    "shifts": "shifts",
    "slopes": "slopes",
    "smearing": "smearing",
    "source": "source",
    "spectrum": "spectrum",
    "split": "split",
    "stage_lengths": "lengths",
    "step_counts": "counts",
    "steps": "steps",
    "table": "table",
    "weights": "weights",
}
"""The attributes of modules on the path to an array, for the group `weights`."""

TRAIN_STATE_NAMES = {"step": "step", "skipped_count": "skipped", "optimiser_state": "optimiser"}
"""The fields of `TrainState` that a checkpoint holds in its group `optimiser`."""

FLOW_KIND_NAMES = {
    "flow": "flow",
    "layer_count": "layers",
    "width": "width",
    "bin_count": "bins",
    "component_count": "components",
}
"""The fields of `FlowConfig`, for the architecture's key `kind`."""

COUPLING_LAYER_NAMES = {
    "dimension_count": "dimensions",
    "sweep_count": "sweeps",
    "width": "width",
    "has_rectangles": "rectangles",
    "has_smearing": "smearing",
}
"""The fields of `CouplingLayerConfig`, for the architecture's key `couplings`."""


def serialise_path(path: jax.tree_util.KeyPath) -> tuple[str | int, ...]:
    """The serialised form of a variable's `path` in an `nnx.State`. Unlisted keys are unchanged."""
    keys = (entry.key for entry in path)
    return tuple(MODULE_ATTRIBUTE_NAMES.get(key, key) for key in keys)


def deserialise_fields(names: Mapping[str, str], values: Mapping[str, Any]) -> dict[str, Any]:
    """Keyword arguments by identifier, from `values` by serialised name."""
    return {identifier: values[name] for identifier, name in names.items()}
