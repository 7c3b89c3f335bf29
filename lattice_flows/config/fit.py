"""The config of a fit to points, which the table and `--set` determine."""

from collections.abc import Iterable
from typing import Self

from pydantic import Field, model_validator

from lattice_flows.config import TargetConfig
from lattice_flows.config.sections import Integer, Section
from lattice_flows.config.target import SpaceModel, SpaceSection, SpaceTrain
from lattice_flows.config.target_defaults import ResolvedDefaults, resolve_defaults
from lattice_flows.errors import InputError

MAX_FIT_DIMENSION = 256
FIT_KEYS = (
    "seed",
    "data.validation_fraction",
    *(f"model.{name}" for name in ("base_components", "kernels", "flow", "layers", "width")),
    *(f"model.{name}" for name in ("bins", "components", "coupling")),
    *(f"train.{name}" for name in ("steps", "minutes", "batch", "learning_rate")),
)
"""The keys that a user may set."""

_MAX_COMPONENT_COUNT = 128
_MAX_MATRIX_ENTRY_COUNT = 1 << 20
_EPOCH_COUNT, _MIN_STEP_COUNT, _MAX_STEP_COUNT = 12, 300, 4000


def validate_fit_keys(keys: Iterable[str]) -> None:
    """Raise `InputError` for any of `keys` that is not in `FIT_KEYS`."""
    for key in keys:
        if key not in FIT_KEYS:
            raise InputError(f"{key} does not apply to a fit. Its keys are {', '.join(FIT_KEYS)}.")


def get_max_component_count(dim: int) -> int:
    """Return the limit of the base's components, each of which has a `dim` × `dim` matrix."""
    return min(_MAX_COMPONENT_COUNT, _MAX_MATRIX_ENTRY_COUNT // dim**2)


class FitData(Section):
    """The identity of the table, and its split."""

    rows: Integer
    sha256: str
    validation_fraction: float = Field(0.1, gt=0, le=0.5)


class FitModel(SpaceModel):
    """The flow, its base mixture and the kernels."""

    base_components: Integer | None = Field(None, ge=1)
    kernels: bool = True


class FitConfig(TargetConfig):
    """The config of a fit. Its target has no energy, and only `FIT_KEYS` apply."""

    target: SpaceSection  # type: ignore[assignment]
    data: FitData
    model: FitModel = FitModel()
    train: SpaceTrain = SpaceTrain()

    @property
    def resolved_defaults(self) -> ResolvedDefaults:
        step_count = _EPOCH_COUNT * self.data.rows // self.train.batch
        defaults = {
            "layers": 2,
            "steps": min(max(step_count, _MIN_STEP_COUNT), _MAX_STEP_COUNT),
            "learning_rate": 0.002,
        }
        return resolve_defaults(self.target, self.model, self.train, defaults)

    @model_validator(mode="after")
    def _validate_component_count(self) -> Self:
        if (self.model.base_components or 0) > (limit := get_max_component_count(self.target.dim)):
            raise ValueError(
                f"model.base_components = {self.model.base_components}: the limit in "
                f"{self.target.dim} dimensions is {limit}"
            )
        return self
