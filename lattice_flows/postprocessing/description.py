"""What a result states about its runs: the distribution, seeds, method, time and completeness."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, cast

from lattice_flows.analysis.result import IncompleteRun, Result, summarise_proposal_weights
from lattice_flows.config import Config, TheoryConfig
from lattice_flows.config.sections import PORTABLE_CONTEXT
from lattice_flows.postprocessing.linear_parameters import replace_parameters
from lattice_flows.postprocessing.path_estimates import create_path_estimator
from lattice_flows.sampling.integration_criteria import (
    compute_ensemble_row_count,
    compute_sweep_count,
)
from lattice_flows.sampling.integration_plan import IntegrationPlan
from lattice_flows.storage.ensemble import Ensemble


def describe_results(results: Iterable[Result], ensembles: Mapping[str, Ensemble]) -> list[Result]:
    """Return `results` with the fields that describe `ensembles`, each at its own `beta`."""
    runs = list(ensembles.values())
    fields: dict[str, Any] = {
        "method": "+".join(sorted({each.method for each in runs})),
        "seeds": [each.config.seed for each in runs],
        "seconds": {
            stage: sum(each.seconds[stage] for each in runs) for stage in ("train", "sample")
        },
        "incomplete_runs": [
            incomplete
            for run, ensemble in ensembles.items()
            if (incomplete := _find_shortfall(run, ensemble))
        ],
    }
    return [
        dataclasses.replace(
            result,
            **fields,
            **describe_distribution(runs[0].config, result.beta, result.parameters),
        )
        for result in results
    ]


def describe_distribution(
    config: Config, beta: float | None, parameters: Mapping[str, float] | None = None
) -> dict[str, Any]:
    """Return the `theory` field at `beta` and `parameters`, or `target`, in the config's keys."""
    options: dict[str, Any] = {"mode": "json", "context": PORTABLE_CONTEXT, "exclude_none": True}
    if not isinstance(config, TheoryConfig):
        return {"target": config.model_dump(**options)["target"]}
    theory = replace_parameters(config.theory, parameters or {})
    return {"theory": theory.model_dump(**options) | {"beta": beta}}


def _find_shortfall(run: str, ensemble: Ensemble) -> IncompleteRun | None:
    """Compare a run with the `sample.count` or `sample.target_error` of its latest job."""
    sample, row_count = ensemble.config.sample, len(ensemble.chain)
    # The reached and the requested value of each quantity that falls short.
    counts = {"samples": (row_count, sample.count or 0)}
    if integration := ensemble.integration_data:
        plan = IntegrationPlan(cast(TheoryConfig, ensemble.config))
        counts["samples"] = row_count, compute_ensemble_row_count(plan, integration.sweep_count)
        counts["path_sweeps"] = integration.sweep_count, compute_sweep_count(plan)
    if annealing := ensemble.annealing_weights:
        for name, direction in annealing.directions.items():
            counts[f"{name}_paths"] = len(direction.log_weights), sample.count or 0
    shortfalls: dict[str, tuple[float, float]] = {
        name: pair for name, pair in counts.items() if pair[0] < pair[1]
    }
    if sample.target_error:
        if estimator := create_path_estimator({run: ensemble}):
            error = list(estimator.compute_curve().values())[-1].error
        else:
            error = summarise_proposal_weights(ensemble.proposals, row_count).error
        if not error <= sample.target_error:
            shortfalls["log_z_error"] = error, sample.target_error
    if not shortfalls:
        return None
    return IncompleteRun(
        run,
        reached={name: pair[0] for name, pair in shortfalls.items()},
        requested={name: pair[1] for name, pair in shortfalls.items()},
    )
