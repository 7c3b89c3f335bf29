"""log Z from the integrals of one run, or of its replicas."""

import math
import os
from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from lattice_flows.analysis.diagnostics import Diagnostic
from lattice_flows.analysis.integration.integral import Integral
from lattice_flows.analysis.integration.measurements import COLD, HOT
from lattice_flows.analysis.result import Estimate
from lattice_flows.analysis.steep_integrand import diagnose_steps
from lattice_flows.config import TheoryConfig
from lattice_flows.config.start_theory import (
    find_start_beta,
    list_changed_keys,
    resolve_segments,
    resolve_start_theory,
)
from lattice_flows.config.theory import Theory
from lattice_flows.errors import InputError
from lattice_flows.postprocessing.replicas import diagnose_chain_agreement, merge_run_diagnostics
from lattice_flows.storage.ensemble import Ensemble


class IntegrationEstimator:
    """Estimates log Z as the inverse-variance mean of the integrals of `ensembles`, keyed by run.

    Ensembles without an integral are ignored. All integrals must end at the same β.
    """

    def __init__(self, ensembles: Mapping[str, Ensemble]) -> None:
        self._integration_data = {
            name: each.integration_data for name, each in ensembles.items() if each.integration_data
        }
        self._integrals = [integration.integral for integration in self._integration_data.values()]
        self._configs = [
            cast(TheoryConfig, ensembles[name].config) for name in self._integration_data
        ]
        self.start_theory, *other_starts = map(resolve_start_theory, self._configs)
        """The theory of `[path.from]`, if the runs have one."""
        if not all(_is_same_start(self.start_theory, each) for each in other_starts):
            key = "path.from"
        elif len({each.betas[0] for each in self._integrals}) > 1:
            key = "path.from_beta"
        else:
            return
        raise InputError(
            f"{key} differs between {', '.join(self._integration_data)}, so they estimate "
            f"different integrals. Give runs with equal {key}."
        )

    @property
    def coupling_name(self) -> str:
        """The key of `compute_curve`: "beta", or the "fraction" λ of a path of actions."""
        return next(iter(self._integration_data.values())).rule.coupling_name

    def collect_details(self) -> dict[str, Any]:
        """Return the `path` entry of `Result.details`."""
        integrations, weights = (
            list(self._integration_data.values()),
            self._compute_replica_weights(),
        )
        by_start = weights @ [each.values_by_start for each in self._integrals]
        details = {
            "coupling": self.coupling_name,
            "nodes": sum(len(each.rule.betas) for each in integrations),
            "sweeps": min(each.sweep_count for each in integrations),
            "dropped_sweeps": max(
                each.integral.discarded_row_count * each.sweeps_per_row for each in integrations
            ),
            "quadrature_error": self._compute_quadrature_error(),
            "from_hot_starts": float(by_start[HOT]),
            "from_cold_starts": float(by_start[COLD]),
            "seconds": sum(each.seconds for each in integrations),
        }
        if self.start_theory:
            details["segments"] = max(resolve_segments(each)[0] for each in self._configs)
        return {"path": details}

    def compute_curve(self) -> dict[float, Estimate]:
        """Return log Z(β) − log Z(β_start) by β. Replicas share only the two endpoints."""
        first, *others = self._integrals
        if not others:
            points = zip(first.values.tolist(), first.errors.tolist(), strict=True)
            return dict(
                zip(first.betas.tolist(), (Estimate(*each) for each in points), strict=True)
            )
        weights = self._compute_replica_weights()
        value = weights @ [each.values[-1] for each in self._integrals]
        variances = [each.errors[-1] ** 2 - each.quadrature_error**2 for each in self._integrals]
        end = Estimate(
            float(value), math.sqrt(weights**2 @ variances + self._compute_quadrature_error() ** 2)
        )
        return {float(first.betas[0]): Estimate(0.0, 0.0), float(first.betas[-1]): end}

    def _compute_replica_weights(self) -> np.ndarray:
        precisions = np.array([each.errors[-1] for each in self._integrals]) ** -2.0
        return precisions / precisions.sum()

    def _compute_quadrature_error(self) -> float:
        """Return the weighted mean: similar rules have correlated errors, which add linearly."""
        return float(
            self._compute_replica_weights() @ [each.quadrature_error for each in self._integrals]
        )

    def _diagnose_integral(self, integral: Integral) -> list[Diagnostic]:
        if integral.diagnostics or find_start_beta(self._configs[0]) is not None:
            return integral.diagnostics
        return diagnose_steps(integral.betas, integral.energies, integral.energy_variances)

    def collect_diagnostics(self) -> list[Diagnostic]:
        """Return each integral's diagnostics; if there are none, test the replicas' agreement."""
        diagnostics = merge_run_diagnostics(
            {
                run: self._diagnose_integral(each.integral)
                for run, each in self._integration_data.items()
            }
        )
        endpoints = {
            run: (integral.values[-1], integral.errors[-1])
            for run, integral in zip(self._integration_data, self._integrals, strict=True)
        }
        return diagnostics or diagnose_chain_agreement(endpoints, "log Z", "path.warm_up")


def _is_same_start(first: Theory | None, second: Theory | None) -> bool:
    if not (first and second):
        return first is second
    # As for [theory], copies of a project may keep the same terms in different directories.
    terms, other_terms = (list(map(os.path.basename, each.terms)) for each in (first, second))
    return terms == other_terms and list_changed_keys(first, second) <= {"terms"}
