"""Formatting of results as text tables."""

import dataclasses
import itertools
import json
import math
import re
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import numpy as np

from lattice_flows.analysis.autocorrelation import ChainMean, ShortChainMean
from lattice_flows.analysis.comparison import Check
from lattice_flows.analysis.means import ArrayMean, flatten_means
from lattice_flows.analysis.point_result import PointResult
from lattice_flows.analysis.quantities import UNDEFINED_MEAN
from lattice_flows.analysis.result import Estimate, Result
from lattice_flows.runtime.progress import align_columns

if TYPE_CHECKING:
    # It imports Matplotlib, which a job does not need.
    from lattice_flows.analysis.peak import Peak

_COLUMNS_PER_TABLE = 4
_MAX_COMPONENT_COUNT = 32
_LABELS = {
    "log_z": "log Z",
    "log_z_difference": "difference of log Z",
    "free_energy_density": "free-energy density",
}


def format_with_error(value: float, error: float) -> str:
    """Format as -485.41130(35): two digits of `error`, in units of the last digit of `value`."""
    if not (math.isfinite(value) and math.isfinite(error) and error > 0):
        return f"{value:.8g}"
    decimal_count = max(0, 1 - math.floor(math.log10(float(f"{error:.2g}"))))
    digits = f"{error:.1f}" if decimal_count == 1 else round(error * 10**decimal_count)
    return f"{value:.{decimal_count}f}({digits})"


def format_label(name: str) -> str:
    """Return the display label of the estimate `name`."""
    return _LABELS.get(name, name.replace("_", " "))


def list_labels(result: Result, max_component_count: float = math.inf) -> dict[str, str]:
    """Return the label of each of `result.estimates`; that of a component has its coordinate.

    Arrays of more than `max_component_count` components are omitted.
    """
    labels = {name: format_label(name) for name in result.estimates}
    for name, mean in result.observables.items():
        if isinstance(mean, ArrayMean):
            for key, coordinate in zip(flatten_means({name: mean}), mean.coordinates, strict=True):
                text = ", ".join(f"{each:g}" for each in np.ravel(coordinate))
                labels[key] = f"{format_label(name)} ({text})"
                if len(mean.components) > max_component_count:
                    del labels[key]
    return labels


def format_result_table(result: Result) -> str:
    """Format one row per estimate of `result`, followed by its runs and its verdict."""
    rows = [("", "estimate", "exact", "tau_int")]
    estimates = result.estimates
    for name, label in list_labels(result, _MAX_COMPONENT_COUNT).items():
        estimate, exact = (
            estimates[name],
            f"{result.exact[name]:.12g}" if name in result.exact else "",
        )
        tau_int = _format_tau_int(estimate) if isinstance(estimate, ChainMean) else ""
        rows.append((label, format_with_error(estimate.value, estimate.error), exact, tau_int))
    verdict = f"{result.summary}: {_format_verdict(result)}"
    return "\n\n".join(
        [align_columns(rows), *_format_reference_beta(result), _format_runs(result), verdict]
    )


def format_curve_table(results: Sequence[Result]) -> str:
    """Format one row for each of `results`, split into tables that fit a terminal's width."""
    keys = results[0].abscissae
    positions = [[f"{value:.8g}" for value in result.abscissae.values()] for result in results]
    tables = _format_tables(results, list_labels(results[0], _MAX_COMPONENT_COUNT), keys, positions)
    hidden_keys = {key.removeprefix("theory.").partition(".")[0] for key in keys}
    runs = _format_runs(results[0], hidden_keys)
    return "\n\n".join([*tables, *_format_reference_beta(results[0]), runs])


def format_scan_table(results: Sequence[PointResult]) -> str:
    """Format one row for each point without its arrays, then the theory's other keys and seeds."""
    labels = {name: text for each in results for name, text in list_labels(each, 0).items()}
    keys = results[0].overrides
    positions = [list(map(json.dumps, result.overrides.values())) for result in results]
    seeds = [seed for result in results for seed in result.seeds]
    incomplete_runs = [run for result in results for run in result.incomplete_runs]
    hidden_keys = {re.sub(r"^(theory|target)\.(\w+).*", r"\2", key) for key in keys}
    runs = _format_runs(
        dataclasses.replace(
            results[0], seeds=seeds, incomplete_runs=incomplete_runs, observables={}
        ),
        hidden_keys,
    )
    return "\n\n".join([*_format_tables(results, labels, keys, positions), runs])


def _format_tables(
    results: Sequence[Result],
    labels: dict[str, str],
    keys: Collection[str],
    positions: Sequence[Sequence[str]],
) -> list[str]:
    """Tabulate the estimates in `labels`. `positions` `[result, key]` are the leading cells."""
    estimates, tables = [result.estimates for result in results], []
    for names in itertools.batched(labels, _COLUMNS_PER_TABLE):
        rows = [(*keys, "verdict", "ESS", *(labels[name] for name in names))]
        for result, scalars, position in zip(results, estimates, positions, strict=True):
            cells = (_format_cell(scalars.get(name, UNDEFINED_MEAN)) for name in names)
            ess = "" if result.ess is None else f"{result.ess:.3g}"
            rows.append((*position, _format_verdict(result), ess, *cells))
        tables.append(align_columns(rows))
    return tables


def format_peak_table(peaks: "Sequence[Peak]") -> str:
    """Format one row for each of `peaks`, followed by the runs of each."""
    key = peaks[0].key
    height_label = f"height of {format_label(peaks[0].observable)}"
    rows: list[tuple[str, ...]] = [("lattice", key, height_label, "verdict")]
    for peak in peaks:
        cells = map(_format_cell, (peak.position, peak.height))
        rows.append((str(peak.lattice), *cells, _format_verdict(peak.result)))
    runs = (_format_runs(peak.result, {key.removeprefix("theory.")}) for peak in peaks)
    return "\n".join([align_columns(rows), "", *runs])


def _format_runs(result: Result, hidden_keys: Collection[str] = ()) -> str:
    """Format the distribution and seeds, then each incomplete run and partial observable."""
    keys = [
        f"{key} = {json.dumps(value)}"
        for key, value in (result.theory or result.target or {}).items()
        if key not in hidden_keys and value not in ([], {})
    ]
    lines = [", ".join([*keys, f"seeds = {result.seeds}"]), *map(str, result.incomplete_runs)]
    lines += [
        f"{format_label(name)} is from {', '.join(runs)} alone: the other runs did not record it."
        for name, runs in result.observable_runs.items()
    ]
    lines += [
        f"{format_label(name)} has {len(mean.components)} components, which --json and --csv list."
        for name, mean in result.observables.items()
        if isinstance(mean, ArrayMean) and len(mean.components) > _MAX_COMPONENT_COUNT
    ]
    return "\n".join(lines)


def _format_reference_beta(result: Result) -> list[str]:
    if not result.log_z_difference:
        return []
    if theory := result.details.get("reference_theory"):
        keys = (f"{key} = {json.dumps(value)}" for key, value in theory.items())
        return [f"Differences of log Z are from the theory with {', '.join(keys)}."]
    return [f"Differences of log Z are from beta = {result.details['reference_beta']:g}."]


def format_check_table(check: Check) -> str:
    """Format the estimates of the flow and the chains of `check`, their pulls, and the verdict."""
    is_hmc = "hmc" in check.heatbath.details
    rows = [("", "flow", "HMC" if is_hmc else "heat bath", "pull")]
    for (name, (flow_estimate, reference_estimate)), pull in zip(
        check.pairs.items(), check.pulls.values(), strict=True
    ):
        rows.append(
            (
                format_label(name),
                _format_cell(flow_estimate),
                _format_cell(reference_estimate),
                f"{pull:+.1f}" * math.isfinite(pull),
            )
        )
    rows.append(("ESS", f"{check.flow.ess:.4f}", f"{check.reverse.ess:.4f}", ""))
    reference_summary = (
        f"{'HMC' if is_hmc else 'Heat bath'}: {check.heatbath.summary}, "
        f"{check.reverse.count:,} configurations evaluated."
    )
    runs = "\n".join([_format_runs(check.flow), *map(str, check.heatbath.incomplete_runs)])
    return f"{align_columns(rows)}\n\n{runs}\n{reference_summary}\nVerdict: {check.verdict}"


def _format_cell(estimate: Estimate | ChainMean) -> str:
    is_frozen = isinstance(estimate, ChainMean) and estimate.frozen
    return format_with_error(estimate.value, estimate.error) + (" frozen" if is_frozen else "")


def _format_verdict(result: Result) -> str:
    if isinstance(result, PointResult) and result.error is not None:
        return "FAILED"
    return "trusted" if result.trusted else "NOT TRUSTED"


def _format_tau_int(mean: ChainMean) -> str:
    if not math.isfinite(mean.value):
        return "undefined, or noise-dominated"
    if isinstance(mean, ShortChainMean):
        return "too few values for an error: raise sample.count, or store more fields"
    return "frozen: no error can be given" if mean.frozen else f"{mean.tau_int:.2f}"
