"""Maxima of reweighted curves, for independent two-level systems with E = 0 or 1 each."""

import numpy as np
import pytest
from scipy.special import expit

from lattice_flows.analysis import reweighting
from lattice_flows.analysis.diagnostics import DiagnosticCode
from lattice_flows.analysis.maxima import CurvePoint, build_grid, locate_maximum
from lattice_flows.analysis.mixture import ReweightingSource
from lattice_flows.analysis.quantities import DerivedQuantity
from lattice_flows.analysis.weights import summarise_weights

SYSTEM_COUNT = 16
# The specific heat β² p (1 − p), with p = expit(−β), peaks where β tanh(β / 2) = 2.
PEAK_BETA, PEAK_HEIGHT = 2.3993572805, 0.4392288399


def sample_chain(rng, beta, count, hold_probability):
    """Each step keeps its state with `hold_probability`, and otherwise draws a new one."""
    draws = rng.binomial(SYSTEM_COUNT, expit(-beta), count).astype(float)
    energy = draws[np.cumsum(rng.random(count) > hold_probability) % count]
    log_weight, observables = np.zeros(count), {"energy": energy, "square": energy**2}
    summary = summarise_weights([log_weight])
    arguments = log_weight, [energy], observables, summary, energy[None, :1000]
    return ReweightingSource(np.array([beta]), str(beta), *arguments, has_absolute_weights=False)


def locate_specific_heat_peak(seed, betas, count, hold_probability):
    rng = np.random.default_rng(seed)
    reweighter = reweighting.Reweighter(
        [sample_chain(rng, beta, count, hold_probability) for beta in betas]
    )

    def build_target(beta):
        quantity = DerivedQuantity(
            ("energy", "square"),
            lambda mean, square: beta**2 * (square - mean**2) / SYSTEM_COUNT,
            is_analytic=True,
        )
        return reweighting.ReweightingTarget(np.array([beta]), {"heat": quantity})

    def estimate_curve(grid):
        points = reweighter.estimate_points(list(map(build_target, grid)))
        for beta, (_, averages, diagnostics, _) in zip(grid, points, strict=True):
            mean, series = averages.estimate_scalar("heat"), averages.build_series("heat")[:]
            yield CurvePoint(beta, mean.value, mean.error, series, diagnostics)

    return locate_maximum(estimate_curve, build_grid(betas), "beta")


def compute_pulls(maximum):
    position, height = maximum.position, maximum.height
    return (position.value - PEAK_BETA) / position.error, (
        height.value - PEAK_HEIGHT
    ) / height.error


def test_errors_are_calibrated_with_autocorrelation(monkeypatch):
    """2 τ_int is 9, so errors that ignore it give pulls of width 3."""
    monkeypatch.setattr(reweighting, "_TOTAL_BLOCK_COUNT", 0)
    maxima = [locate_specific_heat_peak(seed, [1.5, 3.2], 40_000, 0.8) for seed in range(40)]
    pulls = np.array([compute_pulls(each) for each in maxima if not each.diagnostics])
    assert len(pulls) >= 36
    assert np.abs(pulls.mean(axis=0)).max() < 0.5
    assert pulls.std(axis=0).min() > 0.6
    assert pulls.std(axis=0).max() < 1.3


def locate_noisy_maximum(function, error=0.01, max_valid_abscissa=1.0):
    """The curve `function`(x) + a + b x on [−1, 1], where a and b have the mean 0 and `error`."""
    noise = np.random.default_rng(0).normal(size=(2, 1000))
    offsets, slopes = error * np.sqrt(1000) * (noise - noise.mean(axis=1, keepdims=True))

    def estimate_curve(grid):
        for x in grid:
            series = function(x) + offsets + slopes * x
            mean = reweighting.estimate_block_mean(series)
            diagnostics = ["low overlap"] * bool(x > max_valid_abscissa)
            yield CurvePoint(x, mean.value, mean.error, series, diagnostics)

    return locate_maximum(estimate_curve, build_grid([-1, 1]), "x")


def test_a_parabola_has_the_first_order_error():
    position, height, _, diagnostics = locate_noisy_maximum(lambda x: 3 - 2 * (x - 0.123) ** 2)
    assert not diagnostics
    assert (position.value, height.value) == pytest.approx((0.123, 3), abs=1e-9)
    assert (position.error, height.error) == pytest.approx((0.01 / 4, 0.01), rel=0.15)


@pytest.mark.parametrize(
    ("function", "options", "code"),
    [
        (lambda x: x, {}, DiagnosticCode.PEAK_AT_EDGE),
        (lambda x: -x, {}, DiagnosticCode.PEAK_AT_EDGE),
        (lambda x: -((x - 0.9) ** 2), {"error": 0.3}, DiagnosticCode.PEAK_AT_EDGE),
        (lambda x: -((x - 0.5) ** 2), {"max_valid_abscissa": 0.3}, DiagnosticCode.PEAK_AT_EDGE),
        (lambda x: -abs(x - 0.123), {}, DiagnosticCode.AMBIGUOUS_PEAK),
        (lambda x: 0.001 * x - np.cos(6 * x), {}, DiagnosticCode.AMBIGUOUS_PEAK),
        (lambda x: 1.0, {"error": 0}, DiagnosticCode.AMBIGUOUS_PEAK),
        (lambda x: np.nan, {}, DiagnosticCode.AMBIGUOUS_PEAK),
    ],
    ids=["rising", "falling", "flat", "overlap", "cusp", "double", "constant", "undefined"],
)
def test_a_maximum_without_a_valid_error_is_diagnosed(function, options, code):
    assert [each.code for each in locate_noisy_maximum(function, **options).diagnostics] == [code]
