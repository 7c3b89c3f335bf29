"""Paths between two actions: their ends, their derivative, and the heat bath's tables."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gauge import IWASAKI, action_paths
from gauge.action_paths import ActionPath, Segments
from gauge.actions import ImprovedAction, PlaquetteWeights, WilsonAction
from gauge.compiler import compile_function
from gauge.fermions.measurements import measure_fermions
from gauge.fermions.term import FermionTerm
from gauge.groups import U1
from gauge.heatbath.in_sweep_estimator import InSweepEstimator
from gauge.heatbath.interpolation import InterpolatedCheckerboard, LoopDifference
from gauge.heatbath.random_counter import RandomCounter
from gauge.heatbath.staple_weights import compute_coefficients
from tests.helpers import sample_haar_elements

pytestmark = pytest.mark.usefixtures("quick_compiler")


def build_twist_path(lattice, segments=None):
    end = WilsonAction(U1, lattice, 1.5, PlaquetteWeights(twists=(0.3, 0, 0)))
    return ActionPath.from_actions(WilsonAction(U1, lattice, 1.5), end, segments)


def test_segments_join_the_two_actions_up_to_translations():
    path = build_twist_path((2, 2, 6), Segments(3, 2))
    first, change, segment = LoopDifference.from_path(path, False).plaquette_values

    def compute_weights(fraction, completed_count):
        columns = [first.real, first.imag, change.real, change.imag, segment.real]
        weight, _ = compute_coefficients(columns, [fraction, completed_count], float)
        return weight.real + 1j * weight.imag

    np.testing.assert_allclose(compute_weights(0, 0), 1.5 * path.start.build_plaquette_weights())
    np.testing.assert_allclose(compute_weights(1, 2), 1.5 * path.end.build_plaquette_weights())
    for count in (0, 1):
        translated = np.roll(compute_weights(1, count), -2, axis=-1)
        np.testing.assert_allclose(translated, compute_weights(0, count + 1))


def test_local_links_include_every_link_of_a_changing_plaquette():
    difference = LoopDifference.from_path(build_twist_path((6, 8, 4), Segments(2, 2)), True)
    operands = compile_function(InterpolatedCheckerboard.from_difference)(difference)
    _, _, change, _, segment = np.moveaxis(operands.checkerboard.weights.table, -2, 0)
    is_changing = (change != 0) & (segment == 0)
    assert is_changing[..., : operands.local_size].sum() == is_changing.sum() == 4 * 2


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the other tests run on this GPU")
def test_local_sweeps_lower_for_cuda():
    simulate_cuda_platform = pytest.importorskip("tests.test_cuda_lowering").simulate_cuda_platform

    def run_sweep(difference, state, fractions):
        counter = RandomCounter.from_beta(U1, 1.0, 1, 0, np.arange(2))
        operands = InterpolatedCheckerboard.from_difference(difference)
        return operands.run_measured_sweep(state, counter, fractions, 1, InSweepEstimator(True))

    difference = LoopDifference.from_path(build_twist_path((6, 8, 4), Segments(2, 2)), True)
    state = np.ones((2, difference.layout.link_count, 2))
    with simulate_cuda_platform():
        traced = jax.jit(run_sweep).trace(difference, state, np.ones(2))
        module = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert module.count("xla.gpu.ptx") == 4
    assert "callback" not in module


def test_heat_bath_measures_the_difference_of_two_loop_actions():
    """In equilibrium, against S₁ - S₀ of the whole field, between rectangles and weights."""
    start = ImprovedAction(U1, (4, 4), 0.3, IWASAKI)
    end = WilsonAction(U1, (4, 4), 0.8, PlaquetteWeights(1.2, (0.3,), is_open=True))
    chain_count = 512
    links = tuple(sample_haar_elements(U1, (4, 4, chain_count), mu) for mu in range(2))

    def run_sweeps(difference, links):
        operands = InterpolatedCheckerboard.from_difference(difference)

        def run_sweep(state, sweep_index):
            counter = RandomCounter.from_beta(U1, 1.0, 1, sweep_index, np.arange(chain_count))
            fractions = jnp.full(chain_count, 0.4)
            state, columns = operands.run_measured_sweep(
                state, counter, fractions, 1, InSweepEstimator(True)
            )
            links = operands.checkerboard.unpack_links(state)
            return state, columns.at[0].add(start(links) - end(links))

        return jax.lax.scan(run_sweep, operands.checkerboard.pack_links(links), np.arange(60))[1]

    difference = LoopDifference.from_path(ActionPath.from_actions(start, end), True)
    columns = np.array(compile_function(run_sweeps)(difference, links))[10:].mean(axis=0)
    errors = columns.std(axis=1) / chain_count**0.5
    assert (np.abs(columns.mean(axis=1)) < 4 * errors).all()
    assert errors[0] < 0.02


@pytest.mark.parametrize(
    ("first", "last"),
    [
        (FermionTerm(0.5, "staggered", 2), FermionTerm(0.2, "staggered", 2)),
        (FermionTerm(0.1, "wilson", 2), FermionTerm(0.2, "wilson", 2)),
        (FermionTerm(0.2, "wilson", 2), None),
    ],
    ids=["mass", "kappa", "removed"],
)
def test_derivative_with_fermions_is_that_of_the_determinants(first, last, monkeypatch):
    monkeypatch.setattr(action_paths, "estimate_fermions", measure_fermions)
    start, end = (
        dataclasses.replace(action, terms=action.terms + (term,) * bool(term))
        for action, term in (
            (WilsonAction(U1, (2, 2), 1.0), first),
            (WilsonAction(U1, (2, 2), 2.0), last),
        )
    )
    path, step = ActionPath.from_actions(start, end), 1e-4
    links = tuple(np.repeat(sample_haar_elements(U1, (2, 2, 1), mu), 3, -1) for mu in range(2))

    def evaluate_path(links, fractions):
        action = path.interpolate_actions(fractions, jnp.ones(3))
        return action(links), path.estimate_derivative(links, fractions)[0]

    fractions = 0.3 + step * np.arange(-1, 2)
    values, derivatives = np.array(compile_function(evaluate_path)(links, fractions))
    assert derivatives[1] == pytest.approx((values[2] - values[0]) / (2 * step), abs=1e-6)
