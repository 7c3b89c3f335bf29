"""The `[theory]` section."""

import math
import operator
import re
from enum import Enum
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_serializer, field_validator, model_validator

from gauge import IWASAKI, SYMANZIK
from lattice_flows.config.fermions import Fermions
from lattice_flows.config.sections import FunctionNames, Integer, NormaliseName, Section
from lattice_flows.limits import MAX_COUPLING_LAYER_LINKS

MAX_LATTICE_EXTENTS = {2: [2048] * 2, 3: [256] * 3, 4: [64] * 4}
"""For each dimension, a lattice with the maximum site count."""
MAX_BETA = 1000
MAX_DETERMINANT_SLICE, MAX_DETERMINANT_SITES = 128, 128**2
"""Limits of N L₀ and of N L₀ L₁. A determinant costs (N L₀)³ L₁."""
MAX_TERMS, MAX_PARAMETERS = 16, 32
MAX_ANISOTROPY, MAX_TWIST = 1000, 1000

_GROUP_NAMES = {"u1": "u1", "su2": "su2", "su3": "su3", "su3diag": "su3-diag"}
_COLOUR_COUNTS = {"u1": 1, "su2": 2, "su3": 3, "su3-diag": 3}
_RECTANGLE_COEFFICIENTS = {"wilson": 0.0, "symanzik": SYMANZIK, "iwasaki": IWASAKI}
# Measured variance of a coupling flow's log w per link: (divided by β⁴ in 3D and 4D, for
# Symanzik's action in 2D).
_VARIANCE_PER_LINK = {
    "u1": (6e-2, 3e-4),
    "su2": (8e-3, 5e-4),
    "su3-diag": (6e-3, 5e-4),
    "su3": (1.7e-4, 1e-3),
}


class TermKind(Enum):
    """A part of an action, besides the plaquette term, that some algorithm does not support."""

    RECTANGLES = "rectangles"
    PLAQUETTE_WEIGHTS = "twists, open boundaries or anisotropy"
    USER_TERMS = "user-defined terms"
    FERMIONS = "fermions"
    ODD_FLAVOURS = "an odd number of Wilson flavours"


class Theory(Section):
    """A gauge theory: its group, lattice, boundary conditions and action."""

    group: str = Field(description="u1, su2, su3-diag or su3")
    lattice: tuple[Integer, ...] = Field(description="two to four extents, each 2 or more")
    beta: float = Field(ge=0, le=MAX_BETA, description="S = beta * sum of (1 - Re tr U_p / N)")
    action: Annotated[Literal["wilson", "symanzik", "iwasaki"], NormaliseName] = Field(
        "wilson", description="wilson, or with rectangles: symanzik or iwasaki"
    )
    rectangle: float | None = Field(
        None,
        ge=-2,
        le=0.125,
        description="instead of action: the coefficient c of rectangles; plaquettes have 1 - 8c",
        examples=[-0.1],
    )
    twist: tuple[tuple[int, int, int | float], ...] = Field(
        (),
        description="[mu, nu, k]: U_mu,nu at x_mu = x_nu = 0 is multiplied by exp(2 pi i k / N)",
        examples=[[[0, 1, 1]]],
        exclude_if=operator.not_,
    )
    boundary: Annotated[Literal["periodic", "open"], NormaliseName] = Field(
        "periodic",
        description="of the last direction: periodic or open",
        examples=["periodic"],
        exclude_if=lambda boundary: boundary == "periodic",
    )
    anisotropy: float = Field(
        1.0,
        ge=1 / MAX_ANISOTROPY,
        le=MAX_ANISOTROPY,
        description="xi: spatial plaquettes have beta / xi, and temporal ones beta * xi",
        examples=[1.0],
        exclude_if=lambda anisotropy: anisotropy == 1,
    )
    terms: FunctionNames = Field(
        (),
        max_length=MAX_TERMS,
        description="user functions of one configuration, which are added to S",
        examples=[["my_file.py:extra"]],
        exclude_if=operator.not_,
    )
    parameters: dict[str, float] = Field(
        {},
        max_length=MAX_PARAMETERS,
        description="keyword arguments of the terms",
        examples=[{"h": 0.5}],
        exclude_if=operator.not_,
    )
    fermions: Fermions | None = Field(None, exclude_if=operator.not_)

    @field_validator("group")
    @classmethod
    def _normalise_group(cls, name: str) -> str:
        normalised_name = re.sub(r"[\s()_-]", "", name.lower())
        if normalised_name not in _GROUP_NAMES:
            raise ValueError("must be u1, su2, su3-diag or su3")
        return _GROUP_NAMES[normalised_name]

    @field_validator("lattice", mode="before")
    @classmethod
    def _parse_extents(cls, extents: Any) -> tuple[Any, ...]:
        if not isinstance(extents, list | tuple):
            raise ValueError("must be a list of extents, such as [16, 16]")
        return tuple(extents)

    @field_validator("lattice")
    @classmethod
    def _validate_extents(cls, extents: tuple[int, ...]) -> tuple[int, ...]:
        if len(extents) not in MAX_LATTICE_EXTENTS:
            raise ValueError("must have two extents, three or four, such as [16, 16]")
        if min(extents) < 2:
            raise ValueError("every extent must be 2 or more")
        if math.prod(extents) > math.prod(max_extents := MAX_LATTICE_EXTENTS[len(extents)]):
            raise ValueError(
                f"is too large: the limit is {math.prod(max_extents):,} sites, "
                f"such as {max_extents}"
            )
        return extents

    @field_validator("twist", mode="before")
    @classmethod
    def _parse_twists(cls, twists: Any) -> tuple[Any, ...]:
        """Return the twists sorted, with μ < ν, and with each integral number as an `int`."""
        if not (isinstance(twists, list | tuple) and all(map(_is_twist, twists))):
            raise ValueError(
                "must be a list of [mu, nu, k], such as [[0, 1, 1]], with two different directions "
                f"counted from 0, and |k| <= {MAX_TWIST}"
            )
        ordered = sorted((mu, nu, k) if mu < nu else (nu, mu, -k) for mu, nu, k in twists)
        if len({twist[:2] for twist in ordered}) < len(ordered):
            raise ValueError("has two twists of one plane; add their values of k")
        return tuple((int(mu), int(nu), k if k % 1 else int(k)) for mu, nu, k in ordered)

    @field_serializer("twist")
    def _serialise_twists(self, twists: tuple[Any, ...]) -> list[Any]:
        return list(map(list, twists))

    @field_validator("terms")
    @classmethod
    def _validate_term_names(cls, terms: tuple[str, ...]) -> tuple[str, ...]:
        if len({term.rpartition(":")[2] for term in terms}) < len(terms):
            raise ValueError("the functions' names must differ")
        return terms

    @field_validator("parameters")
    @classmethod
    def _sort_parameters(cls, parameters: dict[str, float]) -> dict[str, float]:
        for name in parameters:
            if not name.isidentifier():
                raise ValueError(f"the name {name!r} must be a Python identifier")
        return dict(sorted(parameters.items()))

    @model_validator(mode="after")
    def _validate_parameters(self) -> Self:
        owners = {"beta": "theory.beta"}
        if fermions := self.fermions:
            owners[fermions.parameter_name] = f"theory.fermions.{fermions.parameter_name}"
        for name in self.parameters:
            if not self.terms:
                raise ValueError(
                    f"theory.parameters.{name} is unused, since theory.terms is empty. List a "
                    "term, or remove the parameter"
                )
            if name in owners:
                raise ValueError(
                    f"theory.parameters.{name} has the name of {owners[name]}. Rename it"
                )
        return self

    @model_validator(mode="after")
    def _validate_fermions(self) -> Self:
        if self.fermions and len(self.lattice) != 2:
            raise ValueError(
                f"theory.fermions exist only in two dimensions, and theory.lattice = "
                f"{list(self.lattice)}. Give two extents, or remove the fermions"
            )
        is_staggered = self.fermions and self.fermions.kind == "staggered"
        if is_staggered and any(extent % 2 for extent in self.lattice):
            raise ValueError(
                f"theory.lattice = {list(self.lattice)} must have even extents for "
                "theory.fermions.kind = 'staggered'"
            )
        return self

    @model_validator(mode="after")
    def _validate_action(self) -> Self:
        if self.rectangle is not None and self.action != "wilson":
            raise ValueError("has both action and rectangle; keep one of them")
        return self

    @model_validator(mode="after")
    def _validate_weights(self) -> Self:
        for mu, nu, k in self.twist:
            if nu >= len(self.lattice):
                raise ValueError(
                    f"theory.twist has {[mu, nu, k]}, and the directions of theory.lattice = "
                    f"{list(self.lattice)} are 0 to {len(self.lattice) - 1}. Choose two of them"
                )
            if k % 1 and self.group != "u1":
                raise ValueError(
                    f"theory.twist has k = {k}, and exp(2 pi i k / {self.colour_count}) is not in "
                    f"{self.group}. Choose an integer"
                )
        if (max_beta := self.beta * max(self.anisotropy, 1 / self.anisotropy)) > MAX_BETA:
            raise ValueError(
                f"theory.anisotropy = {self.anisotropy:g} gives some plaquettes the coupling "
                f"{max_beta:g}, and the limit is {MAX_BETA}. Lower theory.beta"
            )
        settings = self.term_settings
        for kind in (TermKind.RECTANGLES, TermKind.FERMIONS):
            if self.weight_settings and kind in settings:
                raise ValueError(
                    f"{settings[TermKind.PLAQUETTE_WEIGHTS]}: plaquette weights are not defined "
                    f"for the {kind.value} of {settings[kind]}. Remove one of the two"
                )
        return self

    @property
    def twist_fractions(self) -> dict[tuple[int, int], float]:
        """For each plane with a phase exp(2πit) other than 1, the t = k/N in (-1/2, 1/2]."""
        count = self.colour_count
        remainders = {(mu, nu): math.remainder(k, count) / count for mu, nu, k in self.twist}
        return {plane: 0.5 if t == -0.5 else t for plane, t in remainders.items() if t}

    @property
    def weight_settings(self) -> dict[str, str]:
        """By key, the config's settings that make the plaquette weights differ from 1."""
        values = self.model_dump(include={"twist", "boundary", "anisotropy"})
        return {
            key: f"theory.{key} = {value!r}"
            for key, value in values.items()
            if key != "twist" or self.twist_fractions
        }

    @property
    def is_within_coupling_layer_limit(self) -> bool:
        """Where S = 0 the layers are the identity, and are skipped above the link limit."""
        return self.is_action_zero or self.link_count <= MAX_COUPLING_LAYER_LINKS

    @property
    def is_action_zero(self) -> bool:
        return self.is_pure_gauge and not self.beta

    @property
    def rectangle_coefficient(self) -> float:
        """The coefficient c of rectangles in the action; plaquettes have 1 - 8c."""
        return self.rectangle or _RECTANGLE_COEFFICIENTS[self.action]

    @property
    def is_improved(self) -> bool:
        return bool(self.rectangle_coefficient)

    @property
    def is_pure_gauge(self) -> bool:
        """Whether S is β times a sum of loops: it has no fermions and no user-defined terms."""
        return not (self.fermions or self.terms)

    @property
    def term_settings(self) -> dict[TermKind, str]:
        """For each kind of term in the action, the config's setting that adds it."""
        settings = {}
        if fermions := self.fermions:
            settings[TermKind.FERMIONS] = f"theory.fermions.kind = {fermions.kind!r}"
            if fermions.flavours % 2:
                settings[TermKind.ODD_FLAVOURS] = f"theory.fermions.flavours = {fermions.flavours}"
        if self.terms:
            settings[TermKind.USER_TERMS] = f"theory.terms = {list(self.terms)}"
        if self.is_improved:
            key = "rectangle" if self.rectangle else "action"
            settings[TermKind.RECTANGLES] = f"theory.{key} = {getattr(self, key)!r}"
        if weight_settings := self.weight_settings:
            settings[TermKind.PLAQUETTE_WEIGHTS] = " and ".join(weight_settings.values())
        return settings

    @property
    def colour_count(self) -> int:
        return _COLOUR_COUNTS[self.group]

    @property
    def is_within_determinant_limit(self) -> bool:
        """Whether the exact fermion determinant is affordable; true without fermions."""
        return not self.fermions or (
            self.colour_count * self.lattice[0] <= MAX_DETERMINANT_SLICE
            and self.colour_count * self.site_count <= MAX_DETERMINANT_SITES
        )

    @property
    def has_topological_charge(self) -> bool:
        """Whether link configurations have an integer winding number."""
        return self.group in ("u1", "su3-diag") and len(self.lattice) == 2

    @property
    def is_flow_feasible(self) -> bool:
        """Whether a flow of the loop term alone is expected to have an ESS above about 0.2."""
        strong_coupling_variance, symanzik_variance = _VARIANCE_PER_LINK[self.group]
        if len(self.lattice) == 2:
            variance_per_link = symanzik_variance * abs(self.rectangle_coefficient / SYMANZIK)
        else:
            variance_per_link = (
                strong_coupling_variance
                * (self.beta * (1 + 8 * abs(self.rectangle_coefficient))) ** 4
            )
        return self.link_count * variance_per_link < 1.5

    @property
    def site_count(self) -> int:
        return math.prod(self.lattice)

    @property
    def cell_count(self) -> int:
        """The volume in lattice units. An open boundary removes one slice."""
        return math.prod(self.lattice[:-1]) * (self.lattice[-1] - (self.boundary == "open"))

    @property
    def link_count(self) -> int:
        return self.site_count * len(self.lattice)


def _is_twist(twist: Any) -> bool:
    """Return whether `twist` is [μ, ν, k], with two different directions."""
    if not (isinstance(twist, list | tuple) and len(twist) == 3):
        return False
    if any(isinstance(each, bool) or not isinstance(each, int | float) for each in twist):
        return False
    mu, nu, k = twist
    return mu != nu and all(x >= 0 and x % 1 == 0 for x in (mu, nu)) and abs(k) <= MAX_TWIST


def format_derivative_name(parameter_name: str) -> str:
    """Return the name of the column dS/dp, which a run stores for each linear user parameter p."""
    return f"action_derivative_{parameter_name}"
