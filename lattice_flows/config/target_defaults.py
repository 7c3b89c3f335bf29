"""Defaults of a `[target]`'s `[model]` and `[train]` keys that depend on other keys."""

from typing import Any, NamedTuple

from lattice_flows.config.sections import EXPONENTIAL_MAPS
from lattice_flows.config.target import SpaceModel, SpaceSection, SpaceTrain

MAX_WEIGHT_COUNT = 30_000_000
MAX_ACTIVATION_COUNT = 500_000_000


class ResolvedDefaults(NamedTuple):
    """The values of `[model]` and `[train]` keys, by their config names, after defaults."""

    flow: str
    components: int
    layers: int
    width: int
    bins: int
    coupling: bool
    batch: int
    steps: int
    loss: str
    learning_rate: float

    def check_size(self, dim: int) -> None:
        """Raise `ValueError` if the estimated weights or activations at `dim` exceed the limits."""
        if self.flow in EXPONENTIAL_MAPS:
            weight_count, activation_count = (
                self.components,
                4 * (dim + 1) * max(dim, self.components),
            )
        else:
            output_count = 3 * max(self.bins, self.components * (self.flow != "spline"))
            weight_count = self.width * (output_count + (0 if self.coupling else 2 * self.width))
            activation_count = dim * (3 * output_count + (0 if self.coupling else 3 * self.width))
        if self.layers * dim * weight_count > MAX_WEIGHT_COUNT:
            raise ValueError(
                f"The model would have over {MAX_WEIGHT_COUNT:,} weights. "
                "Lower model.layers or model.width"
            )
        if self.layers * self.batch * activation_count > MAX_ACTIVATION_COUNT:
            raise ValueError(
                f"A training step would store over {MAX_ACTIVATION_COUNT:,} activations. "
                "Lower train.batch or model.layers"
            )


def resolve_defaults(
    target: SpaceSection,
    model: SpaceModel,
    train: SpaceTrain,
    defaults: dict[str, Any] | None = None,
) -> ResolvedDefaults:
    """Fill the unset keys of `model` and `train` from `defaults`, the flow and `target.dim`."""
    keys: dict[str, Any] = {"bins": 8, "coupling": False, "learning_rate": 0.01}
    if model.flow in EXPONENTIAL_MAPS:
        keys |= {"layers": 16, "steps": 4000, "loss": "reverse", "learning_rate": 0.05}
    elif target.dim <= 12:
        # Several coarse splines learn with less noise than a few fine ones.
        keys |= {"layers": 3, "steps": 2000 if target.dim <= 3 else 5000, "loss": "forward"}
    else:
        # The importance weights' variance is too high for the forward loss, and one network per
        # angle is slow.
        is_torus = target.space == "torus"
        keys |= {
            "layers": 2 if is_torus else 1,
            "steps": 3000,
            "loss": "path",
            "coupling": is_torus,
        }
    keys |= defaults or {}
    for section in (model, train):
        keys |= section.model_dump(include=set(ResolvedDefaults._fields), exclude_none=True)
    return ResolvedDefaults(**{"width": 64 if keys["coupling"] else 32, **keys})
