"""Importance weights, signs and data-dependent quantities, on synthetic series."""

import numpy as np
import pytest
from scipy.stats import norm

from lattice_flows.analysis.autocorrelation import estimate_column_mean
from lattice_flows.analysis.charge_sectors import estimate_sectors_from_chains
from lattice_flows.analysis.components import split_components
from lattice_flows.analysis.diagnostics import Diagnostic, DiagnosticCode
from lattice_flows.analysis.quantities import (
    SIGN_WEIGHT_NAME,
    AdaptiveQuantity,
    ArrayCoordinates,
    ChainAverages,
    DerivedQuantity,
    ImportanceAverages,
)
from lattice_flows.analysis.result import Result, summarise_proposal_weights
from lattice_flows.analysis.series import Chain, Proposals


def test_signed_importance_sampling_is_calibrated():
    """The proposal is N(0, 1), and the target is N(1.1, 1) with the sign of x: the ESS is 0.3."""
    rng, count, shift, pulls = np.random.default_rng(0), 8000, 1.1, []
    mean_sign = 2 * norm.cdf(shift) - 1
    # The observable x² < 1 is even, and the sign is odd.
    expected = (norm.cdf(1 - shift) - 2 * norm.cdf(-shift) + norm.cdf(-1 - shift)) / mean_sign
    for _ in range(200):
        x = rng.standard_normal(count)
        proposals = Proposals(np.zeros(count), shift**2 / 2 - shift * x, {}, np.sign(x))
        summary = summarise_proposal_weights(proposals, count)
        averages = ImportanceAverages(
            {"inner": 1.0 * (x**2 < 1), SIGN_WEIGHT_NAME: np.sign(x)},
            {},
            proposals.build_relative_weights(summary.log_z, is_signed=False),
            Chain(np.arange(count) // 4 * 4),
        )
        inner, sign = map(averages.estimate_mean, ("inner", "mean_sign"))
        pulls.append(
            [
                (summary.log_z - np.log(mean_sign)) / summary.error,
                (inner.value - expected) / inner.error,
                (sign.value - mean_sign) / sign.error,
            ]
        )
    np.testing.assert_allclose(np.std(pulls, axis=0), 1, atol=0.13)
    np.testing.assert_allclose(np.mean(pulls, axis=0), 0, atol=0.25)
    assert inner.tau_int == pytest.approx(2, rel=0.2)


@pytest.mark.parametrize(
    ("bias", "is_trusted"), [(0.01, False), (-0.5, False), (0.3, True), (1, True)]
)
def test_a_sign_that_cancels_is_untrusted(bias, is_trusted):
    rng = np.random.default_rng(1)
    signs, zeros = np.sign(rng.uniform(-1, 1, 4000) + bias), np.zeros(4000)
    averages = ChainAverages({"x": rng.standard_normal(4000), SIGN_WEIGHT_NAME: signs}, {})
    summary = summarise_proposal_weights(Proposals(zeros, zeros, {}, signs), 4000)
    for diagnostics in (
        summary.collect_diagnostics(),
        getattr(averages.estimate_mean("x"), "diagnostics", []),
    ):
        assert [each.code for each in diagnostics] == [DiagnosticCode.SIGN_PROBLEM] * (
            not is_trusted
        )


def test_an_adaptive_fit_gets_the_covariance_and_reports_its_findings():
    mixing = np.array([[1, 0, 0], [0.9, 0.5, 0], [0.5, 0.5, 2]])
    values = 3 + mixing @ np.random.default_rng(2).standard_normal((3, count := 20_000))
    covariance = mixing @ mixing.T / count
    diagnostic = Diagnostic(DiagnosticCode.NO_PLATEAU, "No plateau.")

    def select_fit(averages):
        actual = averages.compute_covariance("curve")
        np.testing.assert_allclose(actual, covariance, rtol=0.08)
        weights = np.linalg.inv(actual).sum(axis=0)
        return DerivedQuantity(
            ("curve",),
            lambda curve: np.average(curve, weights=weights),
            systematic_error=0.01,
            details={"window": [0, 2]},
            diagnostics=[diagnostic],
        )

    definitions = {
        "curve": ArrayCoordinates([0.5, 1, 2]),
        "plateau": AdaptiveQuantity(("curve",), select_fit),
        "doubled": DerivedQuantity(("plateau",), lambda plateau: 2 * plateau),
    }
    averages = ChainAverages(split_components({"curve": values}), definitions)
    observables = {name: averages.estimate_mean(name) for name in averages.names}
    result = Result(samples=count, observables=observables, diagnostics=[])
    assert result.attach_observable_diagnostics().diagnostics == [diagnostic]
    serialised = result.to_json()["observables"]
    error = np.sqrt(1 / np.linalg.inv(covariance).sum() + 0.01**2)
    assert serialised["plateau"]["error"] == pytest.approx(error, rel=0.02)
    assert serialised["doubled"]["error"] == pytest.approx(2 * error, rel=0.02)
    assert serialised["plateau"]["window"] == [0, 2]
    assert serialised["curve"]["coordinates"] == [0.5, 1, 2]


def test_a_function_has_no_error_if_an_input_that_it_uses_has_none():
    columns = {
        "noise": np.random.default_rng(3).standard_normal(4000),
        "constant": np.ones(4000),
        "frozen": 1.0 * (np.arange(4000) > 1500),
        "unthermalised": np.ones(4000),
    }
    sums = DerivedQuantity(tuple(columns), lambda noise, *others: noise + np.array(others))
    averages = ChainAverages(columns, {"sums": sums}, names_without_error={"unthermalised"})
    assert np.isfinite(averages.estimate_mean("sums").error).tolist() == [True, False, False]


def test_sectors_of_a_chain_with_two_charges():
    """Each pair of charges is repeated for 10 steps, and a charge of 2 is too rare to list."""
    probabilities, count = np.array([0.2, 0.79, 0.01]), 4000
    pairs = np.random.default_rng(4).choice([-1.0, 0, 2], (2, count), p=probabilities)
    sectors = estimate_sectors_from_chains(list(pairs.repeat(10, axis=1)), estimate_column_mean)
    assert [each.charge for each in sectors] == [[-1, -1], [-1, 0], [0, -1], [0, 0]]
    for sector in sectors:
        probability = probabilities[np.add(sector.charge, 1)].prod()
        error = np.sqrt((1 / probability - 1) / count)
        assert sector.log_z_difference.error == pytest.approx(error, rel=0.2)
        assert abs(sector.log_z_difference.value - np.log(probability)) < 4 * error
