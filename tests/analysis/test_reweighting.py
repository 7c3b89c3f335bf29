"""Reweighting a solvable model: E has a gamma distribution of shape a, and Z = β^-a."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logsumexp

from lattice_flows.analysis import weighted_sums
from lattice_flows.analysis.diagnostics import DiagnosticCode
from lattice_flows.analysis.mixture import ReweightingSource, order_by_overlap
from lattice_flows.analysis.quantities import DerivedQuantity
from lattice_flows.analysis.reweighting import Reweighter, ReweightingTarget
from lattice_flows.analysis.weights import summarise_weights


def sample_source(rng, shape, beta, count, log_weight_std=0.1, missed_log_z=0.0):
    energy = rng.gamma(shape, 1 / beta, count)
    log_weight = rng.normal(
        -shape * np.log(beta) - log_weight_std**2 / 2 - missed_log_z, log_weight_std, count
    )
    observables = {"energy": energy, "square": energy**2, "constant": np.full(count, 0.3)}
    return ReweightingSource(
        np.array([beta]),
        f"beta = {beta}",
        log_weight,
        [energy],
        observables,
        summarise_weights([log_weight]),
        energy[None, :500],
    )


def reweight_points(sources, betas):
    variance = DerivedQuantity(("energy", "square"), lambda mean, square: square - mean**2)
    targets = [ReweightingTarget(np.array([beta]), {"variance": variance}) for beta in betas]
    return list(Reweighter(sources).estimate_points(targets))


def estimate_means(point):
    return {name: point.averages.estimate_mean(name) for name in point.averages.names}


def compute_pulls(point, shape, beta):
    observables = estimate_means(point)
    return [
        (point.weights.log_z + shape * np.log(beta)) / point.weights.error,
        (observables["energy"].value - shape / beta) / observables["energy"].error,
        (observables["variance"].value - shape / beta**2) / observables["variance"].error,
    ]


def run_trials(shape, sampled_betas, betas, seed_count, count):
    """Return the pulls `[seed, β, quantity]`, and whether each point `[seed, β]` is trusted."""
    points_by_seed = [
        reweight_points([sample_source(rng, shape, beta, count) for beta in sampled_betas], betas)
        for rng in map(np.random.default_rng, range(seed_count))
    ]
    return (
        np.array(
            [
                [
                    compute_pulls(point, shape, beta)
                    for point, beta in zip(points, betas, strict=True)
                ]
                for points in points_by_seed
            ]
        ),
        np.array([[not point.diagnostics for point in points] for points in points_by_seed]),
    )


@pytest.mark.parametrize(
    ("sampled_betas", "betas"),
    [([1.0], [0.95, 1, 1.06]), ([1, 1.15, 1.3], [0.97, 1.07, 1.15])],
    ids=str,
)
def test_errors_are_calibrated(sampled_betas, betas):
    pulls, is_trusted = run_trials(64, sampled_betas, betas, seed_count=80, count=20_000)
    assert is_trusted.all()
    assert np.abs(pulls.mean(axis=0)).max() < 0.35
    # The variance is skewed, so its error is inflated deliberately.
    assert (pulls.std(axis=0) > [0.8, 0.8, 0.6]).all()
    assert pulls.std(axis=0).max() < 1.25


@pytest.mark.parametrize(
    ("shape", "sampled_betas"),
    [(3, [1.0]), (1000, [1.0]), (100, [1, 1.7]), (100, [1, 30])],
    ids=str,
)
def test_points_with_low_overlap_are_untrusted(shape, sampled_betas):
    """`betas` range from the sampled couplings to where the pulls exceed 10."""
    widths = np.array([0, 0.4, 0.8, 1, 1.2, 1.4, 1.7, 2, 2.5, 3, 5, 20]) / np.sqrt(shape)
    betas = np.concatenate([sampled_betas[0] * np.exp(widths), sampled_betas[-1] * np.exp(-widths)])
    pulls, is_trusted = run_trials(shape, sampled_betas, betas, seed_count=20, count=10_000)
    assert is_trusted[:, [0, 1, len(widths)]].all()
    assert np.abs(pulls[is_trusted]).max() < 4
    assert np.nanmax(np.abs(pulls[~is_trusted])) > 10


def test_a_run_keeps_its_precision_among_others():
    rng = np.random.default_rng(0)
    sources = [sample_source(rng, 64, beta, 20_000, log_weight_std=0.01) for beta in (1, 1.15, 1.3)]
    for point, source in zip(reweight_points(sources, [1, 1.15, 1.3]), sources, strict=True):
        assert point.weights.error == pytest.approx(source.summary.error, rel=0.1)
        assert point.weights.log_z == pytest.approx(source.summary.log_z, abs=source.summary.error)
        assert estimate_means(point)["constant"].frozen


def test_a_run_that_misses_part_of_z_is_inconsistent_with_its_neighbour():
    rng = np.random.default_rng(0)
    (point,) = reweight_points(
        [sample_source(rng, 64, 1, 20_000), sample_source(rng, 64, 1.2, 20_000, missed_log_z=0.1)],
        [1],
    )
    assert point.diagnostics[0].code == DiagnosticCode.INCONSISTENT_NEIGHBOURS


@given(st.integers(1, 3000), st.floats(0, 3), st.sampled_from([7, 64, 1 << 18]))
def test_one_source_gives_the_weighted_mean(count, beta, read_row_count):
    source = sample_source(np.random.default_rng(count), 5, 1.0, count + 1)
    source.log_weight[0], source.energies[0][0] = np.nan, np.nan
    factor = np.sin(source.energies[0])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(weighted_sums, "_READ_ROW_COUNT", read_row_count)
        (point,) = reweight_points([dataclasses.replace(source, log_factor=factor)], [beta])
    log_weights = (source.log_weight + (1 - beta) * source.energies[0] + factor)[1:]
    weights = np.exp(log_weights - log_weights.max())
    assert point.weights.log_z == pytest.approx(logsumexp(log_weights) - np.log(count + 1))
    assert point.weights.ess == pytest.approx(
        weights.sum() ** 2 / (weights @ weights) / (count + 1)
    )
    assert estimate_means(point)["energy"].value == pytest.approx(
        np.average(source.energies[0][1:], weights=weights)
    )


def test_chains_in_two_couplings_must_all_be_connected():
    """The first coupling's values overlap, and the second's do not, so sorting hides the gap."""
    rng, sources = np.random.default_rng(0), []
    for couplings in np.array([[1, 1], [1, 30], [1.05, 1], [1.05, 30]]):
        energies, log_weight = rng.gamma(64, 1 / couplings[:, None], (2, 1000)), np.zeros(1000)
        arguments = log_weight, list(energies), {}, summarise_weights([log_weight]), energies
        sources.append(ReweightingSource(couplings, "", *arguments, has_absolute_weights=False))
    order = order_by_overlap(sources)
    assert order[:2] == [0, 2]
    reweighter = Reweighter([sources[index] for index in order])
    (point,) = reweighter.estimate_points([ReweightingTarget(np.array([1.02, 1]), {})])
    assert point.diagnostics[0].code == DiagnosticCode.LOW_CHAIN_OVERLAP
