"""The result of the command `pressure`."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from lattice_flows.analysis.means import replace_non_finite
from lattice_flows.analysis.result import Estimate, Result

type Estimates = dict[str, Estimate]


@dataclass(frozen=True, kw_only=True)
class PressureResult(Result):
    """The pressure p/T^D at `beta` and along the path to it. It has no log Z and no observables.

    Each of `points` has the keys `pressure` or `pressure_difference`, `pressure_derivative` and,
    where `pressure.beta_function` covers its β, `interaction_measure`. `curve` has the first.
    """

    points: dict[float, Estimates]
    """By β, from the start of the path to `beta`."""
    exact_curve: dict[float, float] = field(default_factory=dict)
    """The closed form of `curve` in two dimensions, for display."""

    @property
    def curve_name(self) -> str:
        """The key of `points` whose values are `curve`."""
        return "pressure_difference" if "reference_beta" in self.details else "pressure"

    @property
    def point_names(self) -> list[str]:
        """The keys that any of `points` has."""
        return list(dict.fromkeys(name for each in self.points.values() for name in each))

    @property
    def pressure(self) -> Estimate | None:
        """p/T^D at `beta`; None with `path.from_beta`, which gives a `pressure_difference`."""
        return self.estimates.get("pressure")

    @property
    def estimates(self) -> Estimates:  # type: ignore[override]
        """The last of `points`."""
        return next(reversed(self.points.values()))

    def to_json(self) -> dict[str, Any]:
        values = Result.to_json(replace(self, curve={}, points={}, exact_curve={}))
        del values["points"], values["exact_curve"]
        values["curve"] = [{"beta": beta, **self._serialise_point(beta)} for beta in self.points]
        return replace_non_finite(values | values["curve"][-1])

    def _serialise_point(self, beta: float) -> dict[str, Any]:
        values: dict[str, Any] = dict.fromkeys(
            ("pressure", "pressure_derivative", "interaction_measure")
        )
        values |= {name: asdict(each) for name, each in self.points[beta].items()}
        return values | {f"exact_{self.curve_name}": self.exact_curve.get(beta)}
