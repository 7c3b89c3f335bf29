"""The analysis of a pressure's directory."""

import math
import os
from collections.abc import Sequence
from dataclasses import astuple
from typing import Any, cast

import numpy as np

from gauge.exact import exact_values
from lattice_flows.analysis.diagnostics import Diagnostic
from lattice_flows.analysis.integration.measurements import COLD, HOT
from lattice_flows.analysis.pressure_result import Estimates, PressureResult
from lattice_flows.analysis.result import Estimate, IncompleteRun
from lattice_flows.analysis.sector_diagnosis import SectorDiagnosis, diagnose_path_flux
from lattice_flows.config import TheoryConfig
from lattice_flows.config.loading import Overrides, load_config
from lattice_flows.config.pressure_planning import list_lattice_configs
from lattice_flows.errors import InputError
from lattice_flows.postprocessing.description import describe_distribution
from lattice_flows.postprocessing.text_tables import format_label, format_with_error
from lattice_flows.sampling.integration_criteria import compute_sweep_count
from lattice_flows.sampling.integration_plan import IntegrationPlan
from lattice_flows.storage.pressure_data import PressureData, create_lattice_pair
from lattice_flows.storage.run_directory import PathArgument, PressureDirectory
from lattice_flows.targets.builders import build_action

_BETA_FUNCTION_KEY = "pressure.beta_function"
# No ensemble is recorded, so nothing shows that an abelian flux changes.
_UNOBSERVED_SECTORS = SectorDiagnosis(set(), set(), set(), is_flux_mobile=False)


def estimate_pressure(
    runs: Sequence[PathArgument], overrides: Overrides | None = None
) -> PressureResult:
    """Return the result of `analyze` for `runs`, which must be one directory of a pressure.

    `overrides` may set `pressure.beta_function`.
    """
    if len(runs) > 1:
        raise InputError(
            f"One of {', '.join(map(str, runs))} is a pressure, which is not pooled with other "
            "runs. Analyse each alone."
        )
    if other_keys := sorted((overrides or {}).keys() - {_BETA_FUNCTION_KEY}):
        raise InputError(
            f"--set {other_keys[0]}: the analysis of a pressure can change only "
            f"{_BETA_FUNCTION_KEY}. It has no stored links to measure."
        )
    return build_pressure_result(runs[0], read_pressure_data(runs[0], overrides))


def read_pressure_data(run: PathArgument, overrides: Overrides | None = None) -> PressureData:
    """Read the measurements of the pressure in `run`, with `overrides` applied to its config."""
    run_directory = PressureDirectory(run)
    config = cast(TheoryConfig, load_config(run_directory.read_config(), overrides))
    if not os.path.exists(run_directory.path_file):
        raise InputError(
            f"{run} has no measurements yet. Run `lattice-flows pressure CONFIG --out {run}`."
        )
    return PressureData.from_directory(run_directory, config)


def build_pressure_result(run: PathArgument, data: PressureData) -> PressureResult:
    """Return the estimates and the diagnostics of `data`, which was read from `run`."""
    config, points = data.config, _collect_points(data)
    name = "pressure_difference" if config.path.from_beta else "pressure"
    exact_curve = _compute_exact_curve(config, list(points))
    return PressureResult(
        points=points,
        curve={beta: estimates[name] for beta, estimates in points.items()},
        exact_curve=exact_curve,
        exact={name: exact_curve[config.theory.beta]} if exact_curve else {},
        beta=config.theory.beta,
        method=config.sample.method,
        samples=data.sweep_count * 2 * len(data.rule.betas) * int(data.sweep_factors.sum()),
        observables={},
        diagnostics=data.integral.diagnostics or _diagnose_flux(data),
        seconds={"train": 0.0, "sample": data.seconds},
        details=_collect_details(data),
        seeds=[config.seed],
        incomplete_runs=_list_shortfalls(str(run), data),
        **describe_distribution(config, config.theory.beta),
    )


def tabulate_curve(result: PressureResult) -> list[tuple[str, ...]]:
    """Return a header, and the formatted estimates at each β of `result`."""
    names = result.point_names
    rows = [("beta", *map(format_label, names))]
    for beta, point in result.points.items():
        cells = (
            format_with_error(*astuple(point[name])) if name in point else "" for name in names
        )
        rows.append((f"{beta:.8g}", *cells))
    return rows


def _collect_points(data: PressureData) -> dict[float, Estimates]:
    """Return the estimates by β. The interaction measure is −(a dβ/da) d(p/T^D)/dβ."""
    integral, config = data.integral, data.config
    name = "pressure_difference" if config.path.from_beta else "pressure"
    slopes = np.full(len(integral.betas), math.nan)
    if beta_function := config.pressure.beta_function:
        table_betas, table_slopes = zip(*beta_function, strict=True)
        slopes = np.interp(integral.betas, table_betas, table_slopes, math.nan, math.nan)
    points = {}
    if data.is_extrapolated:
        points[0.0] = dict.fromkeys((name, "pressure_derivative"), Estimate(0.0, 0.0))
    errors = np.sqrt(integral.energy_variances)
    columns = integral.betas, integral.values, integral.errors, -integral.energies, errors, slopes
    for beta, value, error, derivative, derivative_error, slope in np.array(columns).T.tolist():
        points[beta] = {
            name: Estimate(value, error),
            "pressure_derivative": Estimate(derivative, derivative_error),
        }
        if slope < 0:
            measure = Estimate(-slope * derivative, -slope * derivative_error)
            points[beta]["interaction_measure"] = measure
    return points


def _collect_details(data: PressureData) -> dict[str, Any]:
    integral, config = data.integral, data.config
    details: dict[str, Any] = {
        "reference_lattice": list(config.pressure.reference_lattice or ()),
        "path": {
            "coupling": "beta",
            "nodes": len(data.rule.betas),
            "first_beta": float(data.rule.betas[0]),
            "sweeps": data.sweep_count,
            "sweep_factors": data.sweep_factors.tolist(),
            "dropped_sweeps": integral.discarded_row_count * data.sweeps_per_row,
            "quadrature_error": integral.quadrature_error,
            "extrapolation_error": integral.extrapolation_error,
            "from_hot_starts": float(integral.values_by_start[HOT]),
            "from_cold_starts": float(integral.values_by_start[COLD]),
            "seconds": data.seconds,
        },
    }
    return details | ({"reference_beta": config.path.from_beta} if config.path.from_beta else {})


def _compute_exact_curve(config: TheoryConfig, betas: list[float]) -> dict[float, float]:
    """Return the closed form at `betas` less that at the first, or {} if there is none."""
    if len(config.theory.lattice) > 2:
        return {}
    actions = [build_action(each.theory) for each in list_lattice_configs(config).values()]
    log_z = [
        [exact_values(action.replace_beta(beta)).get("log_z", math.nan) for action in actions]
        for beta in betas
    ]
    pressures = log_z @ create_lattice_pair(config).coefficients
    if not np.isfinite(pressures).all():
        return {}
    return dict(zip(betas, (pressures - pressures[0]).tolist(), strict=True))


def _diagnose_flux(data: PressureData) -> list[Diagnostic]:
    """Test that a frozen abelian flux, on either lattice, is within the pressure's error."""
    config, pair = data.config, create_lattice_pair(data.config)
    log_z_errors = data.integral.errors[-1] / np.abs(pair.coefficients)
    for each, error in zip(list_lattice_configs(config).values(), log_z_errors, strict=True):
        action = build_action(each.theory)
        for code, _ in diagnose_path_flux(
            action, config.path.from_beta, error, _UNOBSERVED_SECTORS
        ):
            message = (
                f"Lattice {list(action.lattice)}: the flux of the chains can freeze on the path, "
                "which could change the pressure by more than its error. Lower theory.beta, or "
                "subtract the free_energy_density of a `run` on each lattice."
            )
            return [Diagnostic(code, message)]
    return []


def _list_shortfalls(run: str, data: PressureData) -> list[IncompleteRun]:
    """Compare `data` with the `sample.count` or `sample.target_error` of its latest job."""
    if target_error := data.config.sample.target_error:
        name, reached, requested = "pressure_error", float(data.integral.errors[-1]), target_error
        is_complete = reached <= requested
    else:
        requested = compute_sweep_count(IntegrationPlan(data.config))
        name, reached, is_complete = "path_sweeps", data.sweep_count, data.sweep_count >= requested
    return [] if is_complete else [IncompleteRun(run, {name: reached}, {name: requested})]
