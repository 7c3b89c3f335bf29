"""The `[pressure]` section."""

from itertools import pairwise
from typing import Annotated

from pydantic import Field, field_validator

from lattice_flows.config.sections import CoerceTuple, Integer, Section

MAX_BETA_FUNCTION_POINTS = 10_000

_Pair = Annotated[tuple[float, ...], Field(min_length=2, max_length=2), CoerceTuple]


class Pressure(Section):
    """The keys of the command `pressure`. Other commands ignore them."""

    reference_lattice: Annotated[tuple[Integer, ...], CoerceTuple] | None = Field(
        None,
        description="of zero temperature; by default, the last extent is set to the first",
        examples=[[16, 16]],
    )
    extrapolate: bool = Field(
        True, description="extrapolate to strong coupling, where the pressure is below its error"
    )
    allow_float32: bool = Field(
        True, description="update in float32 if its rounding is far below sample.target_error"
    )
    beta_function: Annotated[tuple[_Pair, ...], CoerceTuple] | None = Field(
        None,
        min_length=1,
        max_length=MAX_BETA_FUNCTION_POINTS,
        description="pairs of beta and a dbeta/da, for the interaction measure",
        examples=[[[5.7, -0.43], [6.0, -0.577]]],
    )

    @field_validator("beta_function")
    @classmethod
    def _sort_points(cls, points: tuple[_Pair, ...] | None) -> tuple[_Pair, ...] | None:
        if points is None:
            return None
        if any(slope >= 0 for _, slope in points):
            raise ValueError("a dbeta/da must be negative, since the spacing a falls with beta")
        points = tuple(sorted(points))
        if any(lower[0] == upper[0] for lower, upper in pairwise(points)):
            raise ValueError("must list each beta once")
        return points
