"""The pressure and its allocation, from synthetic measurements whose integral is known."""

import numpy as np
import pytest
from scipy.signal import lfilter
from scipy.special import iv

from lattice_flows.analysis.diagnostics import DiagnosticCode
from lattice_flows.analysis.integration.lattice_pair import LatticePair
from lattice_flows.analysis.integration.measurements import COLD, HOT, apply_control_variates
from lattice_flows.analysis.integration.node_placement import optimise_nodes
from lattice_flows.analysis.integration.pressure import integrate_pressure
from lattice_flows.analysis.integration.pressure_allocation import allocate_sweeps
from lattice_flows.analysis.integration.quadrature import QuadratureRule

PAIR = LatticePair("u1", ((6, 2), (6, 6)))
FULL_RULE = QuadratureRule.from_interval(0, 4, 24, 1.3)
SHORT_RULE = QuadratureRule.from_interval(1.5, 4, 24, 1.3)


def compute_log_z(betas, site_count):
    characters = iv(np.arange(-20, 21)[:, None], betas) * np.exp(-betas)
    return np.log(np.sum(characters**site_count, axis=0))


def compute_pressure(betas):
    return 4 * (compute_log_z(betas, 12) / 12 - compute_log_z(betas, 36) / 36)


def simulate_measurements(rule, seed, noise=(0.1, 0.1), row_count=128):
    """Return the energies of 2D U(1) on `PAIR`, with white `noise` on each lattice."""
    energies = [
        (compute_log_z(rule.betas - 1e-5, count) - compute_log_z(rule.betas + 1e-5, count)) / 2e-5
        for count in (12, 36)
    ]
    shape = row_count, 2, len(rule.betas), 2
    return np.transpose(energies) + noise * np.random.default_rng(seed).normal(size=shape)


def integrate_measurements(rule, measurements):
    return integrate_pressure(PAIR, rule, measurements, 0, is_extrapolated=rule.betas[0] > 0)


@pytest.mark.parametrize(
    ("group", "lattices", "expected"),
    [
        # Tubes around the time direction give p a⁴ = (3 / N_t) u^(4 N_t), and twice that for SU(3).
        ("su2", ((32, 32, 32, 2), (32,) * 4), 16 * 3 / 2 * 0.3**8),
        ("su3", ((32, 32, 32, 4), (32,) * 4), 256 * 6 / 4 * 0.3**16),
        ("su2", ((32, 32, 2), (32,) * 3), 8 / 2 * 0.3**8),
        ("u1", ((6, 2), (6, 6)), 4 * np.log1p(2 * 0.3**12) / 12),
    ],
)
def test_the_leading_order(group, lattices, expected):
    log_order = LatticePair(group, lattices).compute_log_leading_order(np.array([0.3]))
    assert np.exp(log_order[0]) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("rule", [FULL_RULE, SHORT_RULE], ids=["from 0", "extrapolated"])
def test_pulls_are_calibrated(rule):
    pulls, expected = [], compute_pressure(rule.betas[[8, -1]])
    for seed in range(100):
        integral = integrate_measurements(rule, simulate_measurements(rule, seed))
        assert not integral.diagnostics
        pulls.append((integral.values[[8, -1]] - expected) / integral.errors[[8, -1]])
    assert np.abs(np.mean(pulls, axis=0)).max() < 0.3
    assert 0.7 < np.std(pulls, axis=0).min() <= np.std(pulls, axis=0).max() < 1.15


def test_the_extrapolation_takes_its_amplitude_from_the_measurements():
    measurements = simulate_measurements(SHORT_RULE, 0, (1e-5, 1e-5))
    integral, expected = integrate_measurements(SHORT_RULE, measurements), compute_pressure(1.5)[0]
    assert integral.values[0] == pytest.approx(expected, rel=0.02)
    assert integral.extrapolation_error == pytest.approx(0.2 * expected, rel=0.02)
    # Three times the difference between the lattices contradicts the series.
    measurements[..., 0] += 2 * (measurements[..., 0] - measurements[..., 1] / 3)
    integral = integrate_measurements(SHORT_RULE, measurements)
    assert integral.values[0] == pytest.approx(3 * expected, rel=0.02)
    assert integral.errors[0] > 1.9 * expected


def test_noise_between_dense_nodes_is_not_a_jump():
    rule = QuadratureRule.from_interval(2, 2.5, 48, 1.3)
    for seed in range(20):
        assert not integrate_measurements(rule, simulate_measurements(rule, seed, 1)).diagnostics


@pytest.mark.parametrize("column", [0, 1])
def test_a_first_order_transition_on_either_lattice_is_untrusted(column):
    measurements = simulate_measurements(SHORT_RULE, 0, (0.01, 0.01))
    measurements[:, :, 12:, column] -= 1
    codes = [each.code for each in integrate_measurements(SHORT_RULE, measurements).diagnostics]
    assert codes == [DiagnosticCode.UNRESOLVED_ENERGY_JUMP]
    measurements[:, HOT, 12, column] = measurements[:, COLD, 12, column] + 1
    codes = [each.code for each in integrate_measurements(SHORT_RULE, measurements).diagnostics]
    assert codes == [DiagnosticCode.UNMIXED_PATH_CHAINS]


@pytest.mark.parametrize(
    ("noise_ratio", "pilot_factors", "expected"),
    [(1, (1, 1), [3, 1]), (2, (1, 1), [6, 1]), (1, (4, 1), [6, 1]), (1 / 9, (1, 1), [1, 3])],
)
def test_sweeps_are_proportional_to_the_noise_over_the_root_of_the_cost(
    noise_ratio, pilot_factors, expected
):
    noise = 0.01 * np.sqrt([12, 36]) * [noise_ratio, 1]
    measurements = simulate_measurements(FULL_RULE, 0, noise, 512)
    allocation = allocate_sweeps(PAIR, FULL_RULE, measurements, np.array(pilot_factors), None)
    assert allocation.sweep_factors.tolist() == expected
    assert allocation.rule.betas[[0, -1]].tolist() == [0, 4]
    variance = (PAIR.coefficients * noise) ** 2 @ (np.array(pilot_factors) / expected)
    assert allocation.error == pytest.approx(4 * np.sqrt(variance / 48), rel=0.15)


@pytest.mark.parametrize(("error", "expected"), [(1e-5, 1.5e-5), (1e-3, 1.5e-3), (1.0, 5e-3)])
def test_the_path_starts_where_the_pressure_reaches_the_error(error, expected):
    measurements = simulate_measurements(FULL_RULE, 0)
    rule = allocate_sweeps(PAIR, FULL_RULE, measurements, np.ones(2), lambda _: error).rule
    assert (len(rule.betas), rule.betas[-1]) == (24, 4)
    assert compute_pressure(rule.betas[0])[0] == pytest.approx(expected, rel=0.25)


def test_control_variates_remove_a_mode_that_is_slower_than_their_windows():
    slow_noise, fast_noise = np.random.default_rng(0).normal(size=(2, 456, 2, 200))
    energies = lfilter([0.3], [1, -0.95], slow_noise, axis=0)[200:]
    measurements = np.stack([energies, energies + 2 * fast_noise[200:]], axis=-1)
    # The energy's long-run variance is 36, and the best coefficient, 0.9, leaves 3.6.
    assert 256 * np.mean(apply_control_variates(measurements).mean(axis=0) ** 2) < 5


def test_a_constant_integrand_keeps_the_nodes_of_the_pilot():
    assert optimise_nodes(FULL_RULE, np.ones((32, 2, 24, 3))) == (FULL_RULE, 0)
