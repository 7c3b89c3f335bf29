"""Twists, open boundaries and anisotropy, against dense NumPy and independent closed forms."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, special

from gauge import loops, sectors
from gauge.actions import PlaquetteWeights, WilsonAction
from gauge.exact import exact_values
from gauge.exact_theta import compute_exact_log_z
from gauge.groups import SU2, SU3, SU3_DIAGONAL, U1
from gauge.lattice import from_stored, list_planes, to_stored
from gauge.observables.gradient_flow import SMOOTHING_TIME, measure_smoothed_field, operators
from tests.helpers import convert_to_matrices, every_group, sample_haar_elements
from tests.test_cuda_lowering import simulate_cuda_platform

pytestmark = pytest.mark.usefixtures("quick_compiler")

LATTICE = 3, 2, 4
TWISTS = {1: (0.3, -0.15, 0.4), 2: (0.5, 0.5, 0.0), 3: (1 / 3, -1 / 3, 1 / 3)}


def compute_loop_trace(matrices, twist, site, plane, size):
    """tr / N of one rectangle, times exp(2πi `twist`) if it encloses x_μ = x_ν = 0."""
    (mu, nu), site, product = plane, np.array(site), np.eye(matrices.shape[-1])
    is_twisted = all(
        0 in (site[direction] + np.arange(length)) % LATTICE[direction]
        for direction, length in zip(plane, size, strict=True)
    )
    for direction, sign, length in zip((mu, nu) * 2, (1, 1, -1, -1), size * 2, strict=True):
        for _ in range(length):
            site[direction] += min(sign, 0)
            link = matrices[(direction, *site % LATTICE)]
            product = product @ (link if sign > 0 else link.conj().T)
            site[direction] += max(sign, 0)
    return np.exp(2j * np.pi * twist * is_twisted) * np.trace(product) / len(product)


@every_group
def test_action_and_loops_equal_dense_sums(group):
    weights = PlaquetteWeights(1.7, TWISTS[group.colour_count], is_open=True)
    action = WilsonAction(group, LATTICE, 1.3, weights)

    @jax.jit
    def measure_field(action, elements):
        links, weights = tuple(jnp.moveaxis(elements, -5, 0)), action.plaquette_weights
        values = weights.measure_plaquettes(group, links)
        values |= loops.wilson_loops(group, links, [(2, 3)], weights)
        return action(links), values, to_stored(group, links)

    value, means, stored = measure_field(action, sample_haar_elements(group, (3, *LATTICE, 1)))
    matrices, sites = convert_to_matrices(group.name, stored[0]), list(np.ndindex(LATTICE))
    planes = list(zip(list_planes(3), weights.twists, strict=True))
    traces = np.array(
        [[compute_loop_trace(matrices, t, x, plane, (1, 1)) for x in sites] for plane, t in planes]
    ).reshape(3, *LATTICE)
    boundary = np.array([[0.5, 1, 1, 0.5], [1, 1, 1, 0], [1, 1, 1, 0]]).reshape(3, 1, 1, 4)
    boundary = np.broadcast_to(boundary, traces.shape)
    factors = boundary * np.reshape([1 / 1.7, 1.7, 1.7], (3, 1, 1, 1))
    np.testing.assert_allclose(value, 1.3 * (factors * (1 - traces.real)).sum())
    np.testing.assert_allclose(abs(action.build_plaquette_weights()), factors)
    assert sum(action.loop_weights.values()) == pytest.approx(factors.sum())
    for name, rows in [("", slice(3)), ("spatial_", slice(1)), ("temporal_", slice(1, 3))]:
        expected = np.average(traces[rows].real, weights=boundary[rows])
        np.testing.assert_allclose(means[f"{name}plaquette"], expected)
    large_loops = [
        compute_loop_trace(matrices, t, x, plane, (2, 3)).real
        for (plane, t), x in itertools.product(planes[1:], sites)
        if x[-1] == 0
    ]
    np.testing.assert_allclose(means["wilson_loop_2x3"], np.mean(large_loops))


def test_uniform_flux_through_a_twist_is_translation_invariant():
    """The twisted plaquettes of this field all have the angle 2π × 1.3 / V."""
    (length, height), weights = (4, 5), PlaquetteWeights(twists=(0.3,))
    angle, (x, y) = math.tau * 1.3 / (length * height), np.indices((length, height))
    x_links = np.where(x == 0, -angle * length * ((y - 1) % height), 0)
    stored = np.array([[x_links, angle * ((x - 1) % length)]])

    @jax.jit
    def measure_field(stored):
        links = from_stored(U1, stored)
        return (
            sectors.measure_fluxes(U1, links, weights)
            | loops.wilson_loops(U1, links, [(2, 3)], weights)
            | loops.polyakov_correlators(loops.polyakov_field(U1, links), [3], weights)
        )

    assert {name: each.item() for name, each in measure_field(stored).items()} == pytest.approx(
        {
            "topological_charge": 1.3,
            "wilson_loop_2x3": math.cos(6 * angle),
            "polyakov_correlator_3": math.cos(3 * height * angle),
        }
    )


def test_twisted_gradient_flow_equals_numpy_and_lowers_for_cuda(monkeypatch):
    weights = PlaquetteWeights(twists=TWISTS[1])
    angles = np.random.default_rng(0).normal(0, 0.3, (3, *LATTICE))

    def smooth_field(stored):
        return measure_smoothed_field(U1, from_stored(U1, stored), weights)

    def compute_plaquette_angles(mu, nu):
        values = angles[mu] + np.roll(angles[nu], -1, mu) - np.roll(angles[mu], -1, nu) - angles[nu]
        np.moveaxis(values, (mu, nu), (0, 1))[0, 0] += math.tau * weights.get_twist((mu, nu), 3)
        return values

    actual = jax.jit(smooth_field)(angles[None])
    for _ in range(14):
        force = np.zeros_like(angles)
        for mu, nu in list_planes(3):
            sines = np.sin(compute_plaquette_angles(mu, nu))
            force[mu] -= sines - np.roll(sines, 1, nu)
            force[nu] += sines - np.roll(sines, 1, mu)
        angles = angles + SMOOTHING_TIME / 14 * force
    energy = 0
    for plane in list_planes(3):
        sines, shifts = np.sin(compute_plaquette_angles(*plane)), np.ndindex(2, 2)
        energy += np.mean(np.mean([np.roll(sines, s, plane) for s in shifts], axis=0) ** 2) / 2
    np.testing.assert_allclose(actual.energy, energy, rtol=1e-4)
    plaquette = np.cos([compute_plaquette_angles(*plane) for plane in list_planes(3)]).mean()
    np.testing.assert_allclose(actual.plaquette, plaquette, rtol=1e-5)

    pytest.importorskip("cuda.bindings.nvrtc")
    monkeypatch.setattr(operators, "verify_kernel", lambda *_: 0.0)
    with simulate_cuda_platform():
        traced = jax.jit(lambda stored: smooth_field(stored)).trace(angles[None])
        assert "xla.gpu.ptx" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_twisted_su2_has_the_reference_free_energy():
    twisted, periodic = (
        exact_values(WilsonAction(SU2, (4, 4), 8, PlaquetteWeights(twists=twists)))["log_z"]
        for twists in [(0.5,), ()]
    )
    assert twisted - periodic == pytest.approx(-0.0823836, abs=1e-7)


@pytest.mark.parametrize("group", [SU3, SU3_DIAGONAL], ids=["su3", "su3-diag"])
def test_twisted_free_energy_equals_the_sum_over_representations(group):
    """c_r is a determinant of Bessel functions for SU(3), and their product for its torus."""
    total, beta, shifts = 0, 9, np.arange(-25, 26)
    for p, q in itertools.product(range(-12 * group.is_abelian, 13), repeat=2):
        rows = np.array([p + q, q, 0]) + shifts[:, None]
        orders = rows[..., None] + np.arange(3) - np.arange(3)[:, None]
        ratio = np.linalg.det(special.ive(orders, beta / 3)).sum()
        ratio /= (p + 1) * (q + 1) * (p + q + 2) / 2 or 1
        if group.is_abelian:
            ratio = special.ive(rows, beta / 3).prod(axis=1).sum()
        total += ratio**4 * math.cos(math.tau * (p + 2 * q) / 3)
    action = WilsonAction(group, (2, 2), beta, PlaquetteWeights(twists=(1 / 3,)))
    assert exact_values(action)["log_z"] == pytest.approx(math.log(total), abs=1e-9)


def test_twisted_u1_closed_forms_equal_an_integral_over_plaquettes():
    """On 2 × 2 the fourth twisted plaquette is 2πk minus the others."""
    action = WilsonAction(U1, (2, 2), 1.0, PlaquetteWeights(2.0, (0.3,)))
    angles = (np.indices((60,) * 3).reshape(3, -1) + 0.5) * math.tau / 60 - math.pi
    angles = np.vstack([angles, np.angle(np.exp(1j * (0.3 * math.tau - angles.sum(axis=0))))])
    actions, charges = 2 * (1 - np.cos(angles)).sum(axis=0), angles.sum(axis=0) / math.tau
    weights = np.exp(-actions)

    def average(values):
        return np.average(values, weights=weights)

    exact = exact_values(action, [(1, 1)], [1])
    assert exact["log_z"] == pytest.approx(math.log(weights.mean()))
    assert exact["plaquette"] == pytest.approx(average(np.cos(angles[0])))
    assert exact["wilson_loop_1x1"] == pytest.approx(exact["plaquette"])
    assert exact["polyakov_correlator_1"] == pytest.approx(average(np.cos(angles[0] + angles[1])))
    assert exact["specific_heat"] == pytest.approx(average((actions - average(actions)) ** 2) / 4)
    # Q is discontinuous, so the midpoint rule is less accurate.
    assert exact["topological_charge"] == pytest.approx(average(charges), abs=1e-3)
    assert exact["topological_charge_squared"] == pytest.approx(average(charges**2), abs=1e-3)
    expected = math.log(np.mean(weights * np.cos(4 * charges)))
    assert compute_exact_log_z(action, 4) == pytest.approx(expected, abs=0.01)


def test_open_closed_forms_are_powers_of_one_plaquette():
    weights = PlaquetteWeights(twists=(0.5,), is_open=True)
    exact = exact_values(WilsonAction(SU2, (3, 5), 2.0, weights), [(2, 3)])
    assert exact["log_z"] == pytest.approx(12 * math.log(special.ive(1, 2.0)))
    assert exact["plaquette"] == pytest.approx(special.iv(2, 2.0) / special.iv(1, 2.0))
    assert exact["wilson_loop_2x3"] == pytest.approx(exact["plaquette"] ** 6)

    def integrate_angle(function):
        return integrate.quad(lambda x: function(x) * np.exp(2 * np.cos(x) - 2), -np.pi, np.pi)[0]

    action = WilsonAction(U1, (3, 5), 2.0, weights)
    variance = integrate_angle(np.square) / integrate_angle(np.ones_like) / math.tau**2
    assert exact_values(action)["topological_charge_squared"] == pytest.approx(12 * variance)
    one_plaquette = integrate_angle(lambda x: np.cos(7 * x / math.tau)) / math.tau
    assert compute_exact_log_z(action, 7) == pytest.approx(12 * math.log(one_plaquette))


def test_closed_form_is_omitted_where_its_terms_cancel():
    assert exact_values(WilsonAction(U1, (2, 2), 100, PlaquetteWeights(twists=(0.5,)))) == {}
