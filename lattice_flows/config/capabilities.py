"""The capability table: the terms and lattices that each kernel, model and method supports."""

from typing import Any, NamedTuple

from lattice_flows.config.sections import Method
from lattice_flows.config.theory import (
    MAX_DETERMINANT_SITES,
    MAX_DETERMINANT_SLICE,
    TermKind,
    Theory,
)
from lattice_flows.errors import InputError
from lattice_flows.limits import MAX_COUPLING_LAYER_LINKS

_ALL_TERMS = frozenset(TermKind)
_TERMS_WITH_STAPLES = frozenset({TermKind.RECTANGLES, TermKind.PLAQUETTE_WEIGHTS})


class Capability(NamedTuple):
    """The requirements of one algorithm. All support the plaquette term."""

    description: str
    """The algorithm's name in messages."""
    remedy: str
    """The alternative for a theory that it does not support."""
    terms: frozenset[TermKind] = _ALL_TERMS
    dimension_counts: tuple[int, ...] = (2, 3, 4)
    uses_checkerboard: bool = False
    """Extents must be even, or multiples of 4 with rectangles, so that no two links of one colour
    share a loop."""
    uses_exact_determinant: bool = False

    def find_violation(self, theory: Theory, *, rectangles: bool | None = None) -> str | None:
        """Return a sentence on the first requirement that `theory` violates, or None.

        `rectangles` is whether the checkerboard separates 2×1 loops; by default, `is_improved`.
        """
        for kind, setting in theory.term_settings.items():
            if kind not in self.terms:
                return f"{setting}: {self.description} does not support {kind.value}."
        prefix = f"theory.lattice = {list(theory.lattice)}: {self.description}"
        if len(theory.lattice) not in self.dimension_counts:
            return f"{prefix} does not exist in {len(theory.lattice)} dimensions."
        rectangles = theory.is_improved if rectangles is None else rectangles
        period = 4 if rectangles else 2
        if self.uses_checkerboard and any(extent % period for extent in theory.lattice):
            qualifier = " with rectangles" * rectangles
            return f"{prefix} needs extents that are multiples of {period}{qualifier}."
        if self.uses_exact_determinant and not theory.is_within_determinant_limit:
            return (
                f"{prefix} needs the exact determinant, which for {theory.group} is limited to "
                f"{MAX_DETERMINANT_SITES // theory.colour_count:,} sites and a first extent of "
                f"{MAX_DETERMINANT_SLICE // theory.colour_count}."
            )
        return None

    def supports_theory(self, theory: Theory, *, rectangles: bool | None = None) -> bool:
        """Return whether `find_violation` finds none."""
        return self.find_violation(theory, rectangles=rectangles) is None

    def require_support(self, theory: Theory, *, rectangles: bool | None = None) -> None:
        """Raise `InputError` with the result of `find_violation`, if there is one."""
        if violation := self.find_violation(theory, rectangles=rectangles):
            raise InputError(f"{violation} {self.remedy}")


_USE_HMC = "Change that, or use `lattice-flows hmc`."
_USE_INTEGRATION = 'Change that, or start a run with sample.method = "integration".'

KERNEL_CAPABILITIES = {
    "heatbath": Capability("the heat bath", _USE_HMC, _TERMS_WITH_STAPLES, uses_checkerboard=True),
    "hmc": Capability(
        "HMC",
        "Use an even number, or a flow with `lattice-flows run`.",
        _ALL_TERMS - {TermKind.ODD_FLAVOURS},
    ),
}
"""By transition kernel, in order of preference."""

MODEL_CAPABILITIES = {
    "plaquette-flow": Capability("the plaquette flow", _USE_INTEGRATION, dimension_counts=(2,)),
    "coupling-flow": Capability(
        "a coupling layer",
        _USE_INTEGRATION,
        _ALL_TERMS - {TermKind.PLAQUETTE_WEIGHTS},
        uses_checkerboard=True,
    ),
    "fermion-flow": Capability("the fermion flow", _USE_HMC, dimension_counts=(2,)),
    "annealer": Capability(
        "the heat bath of annealing",
        _USE_INTEGRATION,
        frozenset({TermKind.RECTANGLES}),
        uses_checkerboard=True,
    ),
}
"""By model of a gauge theory."""

METHOD_CAPABILITIES = {
    "flow": Capability("a flow", _USE_HMC, uses_exact_determinant=True),
    "annealing": MODEL_CAPABILITIES["annealer"],
    "integration": KERNEL_CAPABILITIES["hmc"]._replace(description="integration"),
    "controlled-integration": KERNEL_CAPABILITIES["heatbath"]._replace(
        description="the heat bath of controlled-integration", remedy=_USE_INTEGRATION
    ),
}
"""By value of `sample.method`."""


def select_kernel(theory: Theory) -> str:
    """Return "heatbath" if it supports `theory`, or else "hmc". Raise `InputError` if neither."""
    if KERNEL_CAPABILITIES["heatbath"].supports_theory(theory):
        return "heatbath"
    KERNEL_CAPABILITIES["hmc"].require_support(theory)
    return "hmc"


def supports_coupling_layers(theory: Theory) -> bool:
    """Return whether the extents and the size of `theory` allow coupling layers."""
    capability = MODEL_CAPABILITIES["coupling-flow"]
    return capability.supports_theory(theory) and theory.is_within_coupling_layer_limit


def require_coupling_layer_support(theory: Theory, layer_config: dict[str, Any] | None) -> None:
    """Raise `InputError` if the terms, extents or size of `theory` rule out `layer_config`."""
    if not layer_config:
        return
    capability = MODEL_CAPABILITIES["coupling-flow"]
    if theory.is_action_zero:
        capability = capability._replace(terms=_ALL_TERMS)
    capability.require_support(theory, rectangles=layer_config["rectangles"])
    if not theory.is_within_coupling_layer_limit:
        raise InputError(
            f"theory.lattice = {list(theory.lattice)}: coupling layers support at most "
            f"{MAX_COUPLING_LAYER_LINKS:,} links. Choose a smaller one, or start a run with "
            f'sample.method = "{select_integration_method(theory)}".'
        )


def select_integration_method(theory: Theory) -> Method:
    """Return "controlled-integration" if it supports `theory`, or else "integration"."""
    has_heat_bath = METHOD_CAPABILITIES["controlled-integration"].supports_theory(theory)
    return "controlled-integration" if has_heat_bath else "integration"
