"""The `[model]` and `[train]` sections of a gauge theory."""

from typing import Annotated, Any, Literal

from pydantic import Field

from lattice_flows.config.capabilities import supports_coupling_layers
from lattice_flows.config.sections import FlowName, Integer, NormaliseName
from lattice_flows.config.theory import MAX_BETA, Theory
from lattice_flows.config.user_model import RunPath, UserModelKeys, UserTrainingKeys


class LinkModel(UserModelKeys):
    """The architecture of a flow on links: a base distribution and optional coupling layers."""

    base: Annotated[Literal["plaquettes", "haar"], NormaliseName] | None = Field(
        None, description="plaquettes, the default in 2D, or haar", examples=["plaquettes"]
    )
    flow: FlowName | None = Field(
        None,
        description="of plaquettes: spline, mobius or ncp; for su2 also emp",
        examples=["spline"],
    )
    closure: Integer | None = Field(
        None,
        ge=1,
        le=20_000,
        description="plaquettes sampled jointly; by default, enough for an ESS loss of 0.1%",
        examples=[8],
    )
    width: Integer | None = Field(
        None,
        ge=1,
        le=256,
        description="of the networks; by default 16 for u1 and su2, else 32",
        examples=[16],
    )
    bins: Integer = Field(16, ge=4, le=64, description="of the learned splines")
    components: Integer = Field(6, ge=1, le=16, description="of mobius and ncp")
    layers: Integer = Field(8, ge=1, le=32, description="of emp")
    sweeps: Integer | None = Field(
        None,
        ge=0,
        le=64,
        description="of coupling layers; by default, from the theory",
        examples=[2],
    )
    coupling_width: Integer | None = Field(
        None, ge=0, le=256, description="of their networks; 16 in 2D, else none", examples=[16]
    )
    rectangles: bool | None = Field(
        None, description="whether they use 2x1 loops; by default in 2D", examples=[True]
    )
    base_beta: float | None = Field(
        None, ge=0, le=MAX_BETA, description="beta of their plaquette base", examples=[3.0]
    )

    def has_plaquette_base(self, theory: Theory) -> bool:
        """Return whether the base is the 2D plaquette flow, as opposed to the Haar measure."""
        return len(theory.lattice) == 2 and self.base != "haar"

    def resolve_coupling_layer_config(self, theory: Theory, *, annealing: bool) -> dict[str, Any]:
        """Return the coupling layers' architecture with defaults for `theory`; empty if none."""
        if theory.fermions and theory.group == "u1":
            return {}
        dimensions = len(theory.lattice)
        layer_config = {"sweeps": 2, "width": 0, "rectangles": theory.is_improved}
        if annealing:
            layer_config["sweeps"] = 1
        elif dimensions == 2:
            has_period_four = not any(extent % 4 for extent in theory.lattice)
            uses_layers = theory.is_improved
            if not theory.is_pure_gauge:
                uses_layers = supports_coupling_layers(theory)
            sweeps = 2 * uses_layers if self.has_plaquette_base(theory) else 4
            layer_config = {
                "sweeps": sweeps,
                "width": 16,
                "rectangles": has_period_four or theory.is_improved,
            }
        explicit_values = {
            "sweeps": self.sweeps,
            "width": self.coupling_width,
            "rectangles": self.rectangles,
        }
        layer_config |= {key: value for key, value in explicit_values.items() if value is not None}
        return (
            layer_config | {"dimensions": dimensions, "smearing": dimensions > 2}
            if layer_config["sweeps"]
            else {}
        )

    def validate_for_theory(self, theory: Theory, *, annealing: bool) -> None:
        """Raise `ValueError` if a key does not apply to `theory`, or to annealing."""
        if annealing and self.rectangles not in (None, theory.is_improved):
            raise ValueError("In annealing the action determines model.rectangles. Remove the key")
        if theory.fermions and theory.group == "u1" and not self.factory:
            values = self.model_dump(exclude={"flow", "bins", "components"}, exclude_defaults=True)
            if key := next(iter(values), None):
                raise ValueError(f"model.{key} does not apply to u1 with fermions. Remove the key")
        if self.has_plaquette_base(theory):
            choices = ["spline", "mobius", "ncp", *["emp"] * (theory.group == "su2")]
            if self.flow and self.flow not in choices:
                raise ValueError(
                    f"model.flow = {self.flow!r} cannot model {theory.group} links. "
                    f"Choose one of {', '.join(choices)}"
                )
        elif self.base == "plaquettes":
            raise ValueError(
                'model.base = "plaquettes" exists only in two dimensions. Remove the key'
            )
        elif self.flow not in (None, "mobius"):
            raise ValueError(
                f"model.flow = {self.flow!r} is a flow of 2D plaquettes, and coupling layers are "
                "Möbius maps. Remove the key"
            )
        elif self.sweeps == 0 and not annealing:
            raise ValueError("model.sweeps = 0 leaves the Haar measure with no flow. Raise it")


class LinkTrain(UserTrainingKeys):
    """The training keys of a flow on links."""

    batch: Integer | None = Field(  # type: ignore[assignment]
        None,
        ge=1,
        le=2**18,
        description="samples per step, over all devices; 256, or fewer for coupling layers",
        examples=[256],
    )
    start: RunPath | None = Field(
        None, description="a run whose weights to start from", examples=["runs/other"]
    )
