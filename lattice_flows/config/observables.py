"""The `[observables]` section."""

from typing import Annotated, Any, Self

from pydantic import Field, PrivateAttr, field_validator

from lattice_flows.config.gradient_flow import GradientFlowKeys
from lattice_flows.config.potential import PotentialKeys
from lattice_flows.config.sections import FunctionNames, Integer
from lattice_flows.config.theory import Theory
from lattice_flows.errors import InputError

# Each entry is compiled, and takes eight bytes per proposal.
MAX_ENTRIES_PER_KEY = 64
MAX_COMPONENT_COUNT = 4096
"""Of the array that one user function returns."""

_FLOW_KEYS = "flow_times", "scales"
# By key of [theory], the keys that it rules out, each with the reason.
_UNSUPPORTED_KEYS = {
    "twist": {"potential": "the smeared loops are untwisted (observables.wilson_loops are not)"},
    "boundary": {
        **dict.fromkeys(("polyakov_loop", "polyakov_distances"), "no loop winds around time"),
        **dict.fromkeys((*_FLOW_KEYS, "potential"), "it assumes that all time slices are equal"),
    },
    "anisotropy": dict.fromkeys(
        (*_FLOW_KEYS, "potential"), "it assumes one lattice spacing for space and time"
    ),
}

LoopExtent = Annotated[Integer, Field(ge=1)]
LoopSizes = tuple[tuple[LoopExtent, LoopExtent], ...]


class Observables(GradientFlowKeys, PotentialKeys):
    """The optional observables that are measured on each link configuration."""

    wilson_loops: LoopSizes = Field((), description="sizes [R, T], such as [[1, 2], [2, 2]]")
    creutz_ratios: LoopSizes = Field((), description="sizes [R, T]; the loops they need are added")
    polyakov_loop: bool = Field(False, description="around the last direction, and its modulus")
    polyakov_distances: tuple[Annotated[Integer, Field(ge=0)], ...] = Field(
        (), description="of the Polyakov loop's correlator, such as [1, 2]"
    )
    topology: bool = Field(
        False, description="both charges of su3-diag; u1 always measures its charge"
    )
    mesons: bool = Field(False, description="the pion correlator and its effective mass")
    functions: FunctionNames = Field(
        (), description='user functions of one configuration, such as ["my_file.py:name"]'
    )
    derived: FunctionNames = Field(
        (), description='user functions of the dict of means, such as ["my_file.py:ratio"]'
    )
    _measures_sectors: bool = PrivateAttr(False)

    @field_validator("wilson_loops", "creutz_ratios", mode="before")
    @classmethod
    def _parse_loop_sizes(cls, sizes: Any) -> tuple[Any, ...]:
        if not (_is_list(sizes) and all(_is_list(size) and len(size) == 2 for size in sizes)):
            raise ValueError("must be a list of sizes [R, T], such as [[1, 2], [2, 2]]")
        return tuple(map(tuple, sizes))

    @field_validator("polyakov_distances", mode="before")
    @classmethod
    def _parse_distances(cls, distances: Any) -> tuple[Any, ...]:
        if not _is_list(distances):
            raise ValueError("must be a list of distances, such as [1, 2]")
        return tuple(distances)

    @field_validator("wilson_loops", "creutz_ratios", "polyakov_distances", "functions", "derived")
    @classmethod
    def _validate_entry_count(cls, entries: tuple[Any, ...]) -> tuple[Any, ...]:
        if len(entries) > MAX_ENTRIES_PER_KEY:
            raise ValueError(f"has {len(entries)} entries; keep at most {MAX_ENTRIES_PER_KEY}")
        return entries

    @property
    def required_loop_sizes(self) -> list[tuple[int, int]]:
        """The sorted sizes (R, T) of `wilson_loops` and of the loops in `creutz_ratios`."""
        creutz_loops = (
            loop for size in self.creutz_ratios for loop in compute_creutz_exponents(*size)
        )
        return sorted({*self.wilson_loops, *creutz_loops})

    @property
    def function_names(self) -> list[str]:
        return [reference.rpartition(":")[2] for reference in self.functions]

    @property
    def derived_names(self) -> list[str]:
        return [reference.rpartition(":")[2] for reference in self.derived]

    @property
    def measures_sectors(self) -> bool:
        """Whether sector observables are measured, as on Markov chains. It is not serialised."""
        return self._measures_sectors

    def copy_with_sectors(self, theory: Theory) -> Self:
        """Return a copy that also measures every charge and flux of `theory`."""
        needs_topology = theory.has_topological_charge and theory.group != "u1"
        copy = self.model_copy(update={"topology": True} if needs_topology else None)
        copy._measures_sectors = True
        return copy

    def validate_for_theory(self, theory: Theory) -> None:
        """Raise `InputError` if `theory` lacks a requested charge, or a size does not fit."""
        if self.topology and not theory.has_topological_charge:
            raise InputError(
                "observables.topology: only u1 and su3-diag in two dimensions have a winding "
                "number. Set it to false."
            )
        if self.mesons and not theory.fermions:
            raise InputError(
                "observables.mesons = true needs quarks. Add [theory.fermions], or set it to false."
            )
        self._validate_weights(theory)
        self.validate_gradient_flow(theory)
        self.validate_potential(theory)
        *spatial_extents, time_extent = theory.lattice
        max_width, max_duration = min(spatial_extents) - 1, time_extent - 1
        for key in ("wilson_loops", "creutz_ratios"):
            for width, duration in getattr(self, key):
                if width > max_width or duration > max_duration:
                    raise InputError(
                        f"observables.{key}: [{width}, {duration}] does not fit in "
                        f"theory.lattice = {list(theory.lattice)}. "
                        f"The largest size is [{max_width}, {max_duration}]."
                    )
        if (distance := max(self.polyakov_distances, default=0)) > max_width:
            raise InputError(
                f"observables.polyakov_distances: {distance} does not fit in theory.lattice = "
                f"{list(theory.lattice)}. The largest distance is {max_width}."
            )

    def _validate_weights(self, theory: Theory) -> None:
        """Raise `InputError` for an observable that the theory's plaquette weights rule out."""
        for theory_key, setting in theory.weight_settings.items():
            for key, reason in _UNSUPPORTED_KEYS[theory_key].items():
                if getattr(self, key):
                    raise InputError(
                        f"observables.{key} is not supported with {setting}, since {reason}. "
                        "Remove one of the two."
                    )

    def merge_sizes(self, other: Self) -> Self:
        """Return a copy with the sizes and distances of `other` appended, and its potential."""
        keys = ("wilson_loops", "creutz_ratios", "polyakov_distances")
        sizes = {key: getattr(self, key) + getattr(other, key) for key in keys}
        flows = {key: getattr(self, key) or getattr(other, key) for key in _FLOW_KEYS}
        return self.model_copy(update=sizes | flows | self.merge_potential_keys(other))


def compute_creutz_exponents(width: int, duration: int) -> dict[tuple[int, int], int]:
    """Return the exponent p of each loop size in χ(`width`, `duration`) = -Σ p log W(R, T).

    A loop with R = 0 or T = 0 equals 1, and is omitted.
    """
    return {
        (width - width_offset, duration - duration_offset): (-1) ** (width_offset + duration_offset)
        for width_offset in range(min(width, 2))
        for duration_offset in range(min(duration, 2))
    }


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)
