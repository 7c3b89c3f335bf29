"""The result of a run, or of its replicas together."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from scipy.special import chdtrc

from lattice_flows.analysis.autocorrelation import ChainMean
from lattice_flows.analysis.components import format_component_name
from lattice_flows.analysis.diagnostics import (
    Diagnostic,
    DiagnosticCode,
    prefix_diagnostics,
    serialise_diagnostics,
)
from lattice_flows.analysis.means import (
    ArrayMean,
    Mean,
    flatten_means,
    replace_non_finite,
    serialise_mean,
)
from lattice_flows.analysis.quantities import ChainAverages
from lattice_flows.analysis.series import Chain, Proposals, iterate_chunks
from lattice_flows.analysis.weights import MORE_TRAINING_REMEDY, WeightSummary, summarise_weights

if TYPE_CHECKING:
    from gauge.actions import Action

MIN_LOG_Z_ERROR_PER_SITE = 1e-10
"""The flow's least probable bins contribute about a tenth of this to log Z per site."""

_SIGNIFICANCE_LEVEL = 1e-5
_LEADING_OBSERVABLE_NAMES = ("plaquette", "specific_heat")


@dataclass(frozen=True)
class Estimate:
    """A value and its standard error."""

    value: float
    error: float


@dataclass(frozen=True)
class Sector:
    """The part of Z with the topological `charge`, which for su3-diag is the pair [a, b]."""

    charge: float | list[float]
    log_z: Estimate | None = None
    """log |Z_Q|, from a flow."""
    log_z_difference: Estimate | None = None
    """log |Z_Q| − log Z, from Markov chains."""
    sign: int = 1
    """The sign of Z_Q."""


@dataclass(frozen=True)
class IncompleteRun:
    """A run with unmet stopping criteria. Both dicts have the unmet quantities by name."""

    run: str
    reached: dict[str, float]
    requested: dict[str, float]

    def __str__(self) -> str:
        shortfalls = (
            f"{name.replace('_', ' ')} {value:{',' if isinstance(value, int) else '.3g'}} "
            f"({self.requested[name]:,} requested)"
            for name, value in self.reached.items()
        )
        return f"INCOMPLETE: {self.run} has {', '.join(shortfalls)}."


@dataclass(frozen=True, kw_only=True)
class Result:
    """Estimates and their diagnostics.

    A field that the method cannot give is None: a heat bath has no log Z, weights or acceptance.
    """

    log_z: Estimate | None = None
    free_energy_density: Estimate | None = None
    log_z_difference: Estimate | None = None
    """log Z minus that of `details["reference_theory"]`, or else at `details["reference_beta"]`."""
    curve: dict[float, Estimate] = field(default_factory=dict)
    """`log_z` or `log_z_difference`, whichever is set, at each coupling of the path."""
    method: str = "flow"
    ess: float | None = None
    acceptance: float | None = None
    samples: int
    pareto_k: float | None = None
    non_finite: int = 0
    observables: dict[str, Mean]
    sectors: list[Sector] = field(default_factory=list)
    """The topological sectors that have enough samples for an error."""
    diagnostics: list[Diagnostic]
    """The reliability checks that failed."""
    exact: dict[str, float] = field(default_factory=dict)
    """Closed forms of `log_z`, `free_energy_density` and the observables, for display."""
    seconds: dict[str, float] = field(default_factory=dict)
    beta: float | None = None
    """None for a user's own energy, which has neither a coupling nor a density."""
    parameters: dict[str, float] = field(default_factory=dict)
    """What `reweight` changed besides β: "theta", and keys such as "theory.parameters.h"."""
    details: dict[str, Any] = field(default_factory=dict)
    """Additional keys of the JSON that are specific to `method`."""
    theory: dict[str, Any] | None = None
    """The keys of `[theory]`, with this result's `beta`."""
    target: dict[str, Any] | None = None
    seeds: list[int] = field(default_factory=list)
    incomplete_runs: list[IncompleteRun] = field(default_factory=list)
    observable_runs: dict[str, list[str]] = field(default_factory=dict)
    """For each observable that only some runs recorded, those runs."""

    @classmethod
    def from_weights(cls, weights: WeightSummary, site_count: int, **fields: Any) -> Self:
        """Take log Z, -log Z / `site_count` and the ESS from `weights`; the rest is `fields`."""
        error = max(weights.error, MIN_LOG_Z_ERROR_PER_SITE * site_count)
        return cls(
            log_z=Estimate(weights.log_z, error),
            free_energy_density=Estimate(-weights.log_z / site_count, error / site_count),
            ess=weights.ess,
            samples=weights.count,
            pareto_k=weights.pareto_k,
            non_finite=weights.non_finite_count,
            **fields,
        )

    def attach_log_z_difference(
        self, reference_beta: float, difference: Estimate, action: "Action"
    ) -> Self:
        """Return a copy with `difference` = log Z - log Z(`reference_beta`).

        It is stored as `log_z` if `reference_beta` is 0 and `action` vanishes there.
        """
        if reference_beta or not action.is_zero_at_zero_beta:
            details = self.details | {"reference_beta": reference_beta}
            return replace(self, log_z_difference=difference, details=details)
        site_count = math.prod(action.lattice)
        density = Estimate(-difference.value / site_count, difference.error / site_count)
        return replace(self, log_z=difference, free_energy_density=density)

    def attach_observable_diagnostics(self) -> Self:
        """Return a copy whose `diagnostics` include those of the observables, each once."""
        added = (
            diagnostic
            for mean in self.observables.values()
            for diagnostic in getattr(mean, "diagnostics", ())
            if diagnostic not in self.diagnostics
        )
        return replace(self, diagnostics=[*self.diagnostics, *dict.fromkeys(added)])

    @property
    def abscissae(self) -> dict[str, float | None]:
        """β and `parameters`, which locate this result on a curve."""
        return {"beta": self.beta, **self.parameters}

    @property
    def curve_coupling_name(self) -> str:
        """What the keys of `curve` are: "beta", or the "fraction" λ of a path of actions."""
        return self.details.get("path", {}).get("coupling", "beta")

    @property
    def theta(self) -> float:
        """The angle θ in the weight's factor exp(iθQ)."""
        return self.parameters.get("theta", 0.0)

    @property
    def trusted(self) -> bool:
        """Whether every reliability check passed."""
        return not self.diagnostics

    @property
    def doubts(self) -> list[str]:
        """The messages of `diagnostics`."""
        return [diagnostic.message for diagnostic in self.diagnostics]

    @property
    def is_complete(self) -> bool:
        """Whether every run has reached its `sample.count` or `sample.target_error`."""
        return not self.incomplete_runs

    @property
    def free_energy(self) -> Estimate | None:
        """-log Z."""
        return self.log_z and Estimate(-self.log_z.value, self.log_z.error)

    @property
    def summary(self) -> str:
        """One line with the sample count and the statistics of the method."""
        unit = "measurements" if None in (self.acceptance, self.ess) else "proposals"
        phrases = [f"{self.samples:,} {unit}"]
        for value, phrase in (
            (self.non_finite or None, "{} of them not finite"),
            (self.ess, "ESS {:.4f}"),
            (self.acceptance, "acceptance {:.3f}"),
            (
                self.details.get("mode_search"),
                "searched to {0[min_mode_fraction]:.1g} of the space",
            ),
            (self.details.get("chains"), "{} chains"),
            (self.details.get("thermalisation"), "thermalised for {} sweeps"),
            (self.details.get("link_updates_per_second"), "{:.3g} link updates/s"),
        ):
            phrases += [] if value is None else [phrase.format(value)]
        if path := self.details.get("path"):
            phrases += [f"{self.method} with {path['sweeps']:,} sweeps at {path['nodes']} nodes"]
        if paths := self.details.get("annealing"):
            phrases += [f"paths of {paths['steps']:,} steps"]
            phrases += [
                f"{paths[side]['paths']:,} {side} with ESS {paths[side]['ess']:.3f}"
                for side in ("forward", "reverse")
            ]
        return ", ".join(phrases)

    @property
    def estimates(self) -> dict[str, Estimate | ChainMean]:
        """Every scalar that has a value and an error, by name. Components are `name[index]`."""
        free_energy_name = "free_energy" if self.beta is None else "free_energy_density"
        scalars = flatten_means(self.observables)
        leading = {name: scalars[name] for name in _LEADING_OBSERVABLE_NAMES if name in scalars}
        free_energies = {
            name: getattr(self, name) for name in ("log_z", free_energy_name, "log_z_difference")
        }
        return {
            **{name: each for name, each in free_energies.items() if each},
            **leading,
            **scalars,
        }

    def to_json(self) -> dict[str, Any]:
        """Return JSON-serialisable values, with None for numbers that are not finite."""
        values: dict[str, Any] = asdict(replace(self, observables={}))
        values |= serialise_diagnostics(self.diagnostics)
        del values["diagnostics"]
        exact = values.pop("exact")
        values |= values.pop("parameters") | values.pop("details")
        values["sectors"] = [
            {key: item for key, item in sector.items() if item is not None}
            for sector in values["sectors"]
        ]
        for key in ("theory", "target", "incomplete_runs", "observable_runs", "sectors"):
            if not values[key]:
                del values[key]
        if self.log_z_difference is None:
            del values["log_z_difference"]
        else:
            values["exact_log_z_difference"] = exact.get("log_z_difference")
        if curve := values.pop("curve"):
            key = "log_z" if self.log_z else "log_z_difference"
            values["curve"] = [
                {self.curve_coupling_name: at, key: each} for at, each in curve.items()
            ]
        for name, mean in self.observables.items():
            exact_value = exact.get(name)
            if isinstance(mean, ArrayMean) and format_component_name(name, 0) in exact:
                exact_value = [exact.get(each) for each in flatten_means({name: mean})]
            values["observables"][name] = serialise_mean(mean) | {"exact": exact_value}
        values["exact_log_z"] = exact.get("log_z")
        if self.beta is None:
            del values["beta"], values["free_energy_density"]
            values["free_energy"] = self.free_energy and asdict(self.free_energy)
        else:
            values["exact_free_energy_density"] = exact.get("free_energy_density")
        return replace_non_finite(
            values | {"trusted": self.trusted, "is_complete": self.is_complete}
        )


def summarise_proposal_weights(proposals: Proposals, count: int) -> WeightSummary:
    """Summarise the weights of the first `count` `proposals`, including their sign."""
    summary = summarise_weights(proposals.log_weights(rows) for rows in iterate_chunks(count))
    if proposals.sign is None or not math.isfinite(summary.log_z):
        return summary
    weights = proposals.build_relative_weights(summary.log_z)
    chunks = (weights[rows] for rows in iterate_chunks(count))
    mean_sign, mean_square = np.sum([(each.sum(), each @ each) for each in chunks], axis=0) / count
    if mean_sign > 1 - 1e-12:
        return summary
    with np.errstate(divide="ignore", invalid="ignore"):
        return replace(
            summary,
            log_z=summary.log_z + float(np.log(abs(mean_sign))),
            error=float(np.sqrt((mean_square / mean_sign**2 - 1) / (count - 1))),
            mean_sign=float(mean_sign),
        )


def estimate_from_proposals(
    proposals: Proposals,
    chain: Chain,
    site_count: int,
    averages: ChainAverages | None = None,
    remedy: str = MORE_TRAINING_REMEDY,
) -> Result:
    """Estimate log Z from all `proposals`, and observables from `averages` or else along `chain`.

    `remedy` tells the user how to improve the model.
    """
    weights = summarise_proposal_weights(proposals, len(proposals))
    averages = averages or ChainAverages(chain.build_histories(proposals.observables), {})
    return Result.from_weights(
        weights,
        site_count,
        acceptance=chain.compute_acceptance(),
        observables={name: averages.estimate_mean(name) for name in averages.names},
        diagnostics=weights.collect_diagnostics(remedy),
    )


def diagnose_replicas(
    replicas: Mapping[str, Proposals], site_count: int, remedies: Mapping[str, str] | None = None
) -> list[Diagnostic]:
    """Test each replica's weights and, if they pass, that all replicas give the same log Z.

    Pooled weights would hide a replica that misses much of Z. Both mappings are by run name.
    """
    summaries = {
        name: summarise_proposal_weights(proposals, len(proposals))
        for name, proposals in replicas.items()
    }
    diagnostics = []
    for name, summary in summaries.items():
        remedy = (remedies or {}).get(name, MORE_TRAINING_REMEDY)
        diagnostics += prefix_diagnostics(f"{name}: ", summary.collect_diagnostics(remedy))
    errors = [max(each.error, MIN_LOG_Z_ERROR_PER_SITE * site_count) for each in summaries.values()]
    if diagnostics or not are_inconsistent([each.log_z for each in summaries.values()], errors):
        return diagnostics
    message = (
        f"The replicas {', '.join(summaries)} disagree on log Z, so a model may have missed a "
        "mode. Analyse each alone, and omit the one with the lowest log Z."
    )
    return [Diagnostic(DiagnosticCode.INCONSISTENT_REPLICAS, message)]


def are_inconsistent(values: Sequence[float], errors: Sequence[float]) -> bool:
    """Whether a χ² test rejects that independent `values`, with `errors`, have a common mean."""
    precisions = np.array(errors) ** -2.0
    chi_squared = precisions @ (np.array(values) - np.average(values, weights=precisions)) ** 2
    return len(values) > 1 and bool(chdtrc(len(values) - 1, chi_squared) < _SIGNIFICANCE_LEVEL)
