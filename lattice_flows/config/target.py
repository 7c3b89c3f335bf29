"""The `[target]` section, a user-defined energy, and its `[model]` and `[train]` sections."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from lattice_flows.config.sections import (
    CoerceTuple,
    FlowName,
    FunctionName,
    FunctionNames,
    Integer,
    NormaliseName,
    Section,
)
from lattice_flows.config.user_model import UserModelKeys, UserTrainingKeys
from lattice_flows.limits import MAX_CONCENTRATION, MAX_SCALE

MAX_DIMENSION = 1024
MAX_EXPONENTIAL_MAP_DIMENSION = 16

# The supported spaces and the required keys of each kind of base distribution.
_BASE_REQUIREMENTS = {
    "uniform": (("sphere", "torus"), set()),
    "von-mises-fisher": (("sphere", "torus"), {"mean", "concentration"}),
    "wrapped-normal": (("torus",), {"mean", "scale"}),
    "projected-normal": (("sphere",), {"mean", "scale"}),
}


class SpaceSection(Section):
    """The sphere S^dim or the torus T^dim."""

    space: Annotated[Literal["sphere", "torus"], NormaliseName] = Field(
        description="sphere or torus"
    )
    dim: Integer = Field(ge=1, le=MAX_DIMENSION, description="D of S^D or T^D")


class Target(SpaceSection):
    """The density exp(-energy) on a space."""

    energy: FunctionName = Field(description="of one point; the density is exp(-energy)")
    parameters: dict[str, int | float] = Field({}, description="keyword arguments of the energy")
    observables: FunctionNames = Field((), description="more functions of one point, to average")

    @field_validator("observables")
    @classmethod
    def _validate_observable_names(cls, functions: tuple[str, ...]) -> tuple[str, ...]:
        names = ["log_q", "action", *(function.rpartition(":")[2] for function in functions)]
        if len(set(names)) < len(names):
            raise ValueError("the functions' names must differ, and not be log_q or action")
        return functions


class BaseComponentConfig(Section):
    """One component of the mixture `model.base`, with the keys that its `kind` requires."""

    kind: Annotated[str, NormaliseName]
    mean: Annotated[tuple[float, ...], CoerceTuple] | None = None
    concentration: float | None = Field(None, ge=0, le=MAX_CONCENTRATION)
    scale: float | None = Field(None, ge=1e-4, le=MAX_SCALE)
    weight: float = Field(1, gt=0)

    @model_validator(mode="after")
    def _validate_required_keys(self) -> Self:
        if self.kind not in _BASE_REQUIREMENTS:
            raise ValueError(f"kind must be one of {', '.join(_BASE_REQUIREMENTS)}")
        required_keys = _BASE_REQUIREMENTS[self.kind][1]
        if set(self.model_dump(exclude={"kind", "weight"}, exclude_none=True)) != required_keys:
            raise ValueError(
                f"{self.kind} takes {' and '.join(sorted(required_keys)) or 'only a weight'}"
            )
        return self

    def validate_for_target(self, target: Target) -> None:
        """Raise `ValueError` unless `kind` and `mean` are valid on the space of `target`."""
        if target.space not in _BASE_REQUIREMENTS[self.kind][0]:
            raise ValueError(f"model.base: there is no {self.kind} on a {target.space}")
        coordinate_count = target.dim + (target.space == "sphere")
        if self.mean is not None and len(self.mean) != coordinate_count:
            raise ValueError(
                f"model.base: the mean must have {coordinate_count} entries, one per coordinate"
            )
        if self.concentration is not None and target.space == "sphere" and not any(self.mean or ()):
            raise ValueError("model.base: the mean is a direction, and must not be zero")


class SpaceModel(UserModelKeys):
    """The architecture of a flow on a torus or sphere."""

    flow: FlowName = Field("spline", description="spline, mobius, ncp; on a sphere also emp, emsre")
    layers: Integer | None = Field(
        None, ge=1, le=64, description="by default, from the flow and dim", examples=[3]
    )
    width: Integer | None = Field(
        None, ge=1, le=512, description="of the networks; 32, or 64 for couplings", examples=[32]
    )
    bins: Integer | None = Field(
        None, ge=2, le=64, description="of each spline; 8 by default", examples=[8]
    )
    components: Integer = Field(12, ge=1, le=64, description="of mobius, ncp and emsre")
    coupling: bool | None = Field(
        None, description="on a torus; by default if dim is above 12", examples=[False]
    )
    base: Annotated[tuple[BaseComponentConfig, ...], CoerceTuple] = Field(
        (), max_length=32, description="components of the base mixture; uniform if none"
    )

    @field_validator("base", mode="before")
    @classmethod
    def _wrap_single_component(cls, base: Any) -> Any:
        return [base] if isinstance(base, dict) else base


class SpaceTrain(UserTrainingKeys):
    """The training keys of a flow on a torus or sphere."""

    learning_rate: float | None = Field(  # type: ignore[assignment]
        None, gt=0, le=1, description="peak value; by default, from the flow", examples=[0.01]
    )
    tempering: float = Field(
        0.4, ge=0, lt=1, description="fraction of the steps in which the energy is tempered"
    )
