"""The `[path]` section."""

import difflib
import operator
from typing import Any, Self

from pydantic import (
    ConfigDict,
    Field,
    SerializationInfo,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_serializer,
    field_validator,
    model_validator,
)
from pydantic.fields import FieldInfo

from lattice_flows.config.sections import FunctionNames, Integer, Section
from lattice_flows.config.theory import MAX_BETA, Theory

MAX_ANNEALING_STEPS, MAX_ANNEALING_PATHS = 10**7, 10**6
_FIXED_THEORY_KEYS = ("group", "lattice")
_TERMS_ADAPTER: TypeAdapter[tuple[str, ...]] = TypeAdapter(FunctionNames)


class CouplingPath(Section):
    """The path from `from_beta` or `[path.from]` to `[theory]`, for integration and annealing."""

    model_config = ConfigDict(serialize_by_alias=True)

    start_keys: dict[str, Any] = Field(
        {},
        alias="from",
        description="keys of [theory] at the path's start; the result is a difference of log Z",
        examples=[{"twist": []}],
        exclude_if=operator.not_,
    )
    """`resolve_start_theory` validates its values."""
    from_beta: float = Field(
        0.0,
        ge=0,
        le=MAX_BETA,
        description="0 gives the absolute log Z; otherwise log Z(beta) - log Z(from_beta)",
    )
    nodes: Integer | None = Field(
        None,
        ge=4,
        le=512,
        description="couplings at which the energy is measured; by default, from the path's length",
        examples=[32],
    )
    steps: Integer | None = Field(
        None,
        ge=1,
        le=MAX_ANNEALING_STEPS,
        description="of an annealed path; by default, enough for an ESS near 0.7",
        examples=[200],
    )
    over_relaxations: Integer | None = Field(
        None,
        ge=0,
        le=100,
        description="in each sweep of the path; by default, from the method and group",
        examples=[8],
    )
    warm_up: Integer = Field(
        64, ge=1, le=10**9, description="sweeps in which the hot starts are cooled to their nodes"
    )
    segments: Integer | None = Field(
        None,
        ge=1,
        description="parts of a twist that change one at a time; by default, from its size",
        examples=[1],
        exclude_if=operator.not_,
    )

    @classmethod
    def collect_fields(cls) -> dict[str, FieldInfo]:
        return {field.alias or name: field for name, field in super().collect_fields().items()}

    @field_validator("start_keys")
    @classmethod
    def _validate_start_keys(cls, keys: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        names = [name for name in Theory.model_fields if name not in _FIXED_THEORY_KEYS]
        for key in sorted(keys.keys() - set(names)):
            if key in _FIXED_THEORY_KEYS:
                raise ValueError(f"both ends of a path have one {key}; remove path.from.{key}")
            matches = difflib.get_close_matches(key.lower(), names, n=1)
            remedy = f"Did you mean {matches[0]}" if matches else f"Use {', '.join(names)}"
            raise ValueError(f"has the unknown key {key!r}. {remedy}")
        if "terms" not in keys:
            return keys
        try:
            terms = _TERMS_ADAPTER.validate_python(keys["terms"], context=info.context)
        except ValidationError as error:
            cause = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise ValueError(f"terms = {keys['terms']!r} {cause}") from None
        return keys | {"terms": terms}

    @field_serializer("start_keys")
    def _serialise_start_keys(self, keys: dict[str, Any], info: SerializationInfo) -> Any:
        if "terms" not in keys:
            return keys
        return keys | {"terms": _TERMS_ADAPTER.dump_python(keys["terms"], context=info.context)}

    @model_validator(mode="after")
    def _validate_start(self) -> Self:
        if self.start_keys and self.from_beta:
            raise ValueError(
                f"has both from_beta = {self.from_beta:g} and [path.from]. Move it to "
                "path.from.beta"
            )
        return self
