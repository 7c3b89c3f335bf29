"""Flows and chains of U(1) with plaquette weights, against the closed forms."""

import math

import jax
import numpy as np
import pytest
from scipy import special

import lattice_flows
from gauge.actions import PlaquetteWeights, WilsonAction
from gauge.groups import U1
from gauge.sectors import list_fluxes
from lattice_flows.analysis.diagnostics import DiagnosticCode
from lattice_flows.analysis.equilibrium import diagnose_chains
from lattice_flows.analysis.multiple_chains import ChainLayout
from lattice_flows.sampling.proposals import draw_proposals
from lattice_flows.targets.builders import build_target
from tests.helpers import read_datasets
from tests.methods.test_compilation_count import record_compilations
from tests.test_cuda_lowering import simulate_cuda_platform

pytestmark = pytest.mark.usefixtures("quick_compiler")

CONFIG = {
    "theory": {
        "group": "u1",
        "lattice": [2, 4],
        "beta": 1.25,
        "twist": [[0, 1, 0.3]],
        "anisotropy": 2.0,
    },
    "train": {"steps": 100},
    "sample": {"count": 8000, "save_every": 50},
    "observables": {"wilson_loops": [[1, 2]]},
}


@pytest.fixture(scope="module")
def twisted_run(tmp_path_factory, quick_compiler):
    run_directory = tmp_path_factory.mktemp("twisted") / "run"
    return run_directory, lattice_flows.run(CONFIG, run_directory)


def assert_exact(result, *names):
    assert result.trusted, result.doubts
    assert result.exact.keys() >= {"plaquette", "specific_heat", "topological_charge", *names}
    for name, exact in result.exact.items():
        estimate = result.estimates[name]
        assert abs(estimate.value - exact) < 4 * estimate.error, name


def assert_density_of_stored_links(run_directory):
    datasets = read_datasets(run_directory)
    rows = datasets["chain/proposal"][datasets["configurations/step"]]
    log_q = lattice_flows.TrainedModel(run_directory).log_q(datasets["configurations/links"])
    np.testing.assert_allclose(log_q, datasets["proposals/log_q"][rows], atol=1e-7)


def test_flow_samples_a_twist_and_an_anisotropy(twisted_run):
    run_directory, result = twisted_run
    assert_exact(result, "log_z", "wilson_loop_1x2", "topological_susceptibility")
    orders = np.arange(-20, 21)
    partition = special.ive(orders, 2.5) ** 8 @ np.cos(math.tau * 0.3 * orders)
    assert result.exact["log_z"] == pytest.approx(math.log(partition))
    assert result.ess > 0.95
    assert {-0.7, 0.3} <= {sector.charge for sector in result.sectors}
    assert_density_of_stored_links(run_directory)
    (reweighted,) = lattice_flows.reweight(run_directory, 1.4)
    assert_exact(reweighted, "log_z")


def test_trained_model_samples_an_open_lattice(twisted_run, tmp_path):
    overrides = {"theory.boundary": "open", "theory.lattice": [3, 5]}
    lattice_flows.sample(twisted_run[0], tmp_path, overrides)
    result = lattice_flows.analyze(tmp_path)
    assert_exact(result, "log_z", "wilson_loop_1x2", "topological_susceptibility")
    assert result.exact["log_z"] == pytest.approx(12 * math.log(special.ive(0, 2.5)))
    assert result.ess > 0.999
    assert result.sectors == []
    assert_density_of_stored_links(tmp_path)
    with pytest.raises(lattice_flows.InputError, match="theory"):
        lattice_flows.analyze([twisted_run[0], tmp_path])


def test_flow_with_other_weights_compiles_nothing(twisted_run, tmp_path):
    overrides = {"theory.twist": [[0, 1, -0.1]], "theory.anisotropy": 2.1}
    with record_compilations() as names:
        lattice_flows.sample(twisted_run[0], tmp_path, overrides)
    assert names == []
    assert_exact(lattice_flows.analyze(tmp_path), "log_z")


@pytest.mark.parametrize("boundary", ["periodic", "open"])
def test_weighted_flows_lower_for_cuda(twisted_run, boundary):
    target = build_target(lattice_flows.load_config(CONFIG, {"theory.boundary": boundary}))
    arguments = lattice_flows.TrainedModel(twisted_run[0]).flow, target, 1, np.arange(4)
    with simulate_cuda_platform():
        traced = jax.jit(draw_proposals).trace(*arguments)
        assert "callback" not in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_hmc_samples_an_open_lattice(tmp_path):
    result = lattice_flows.run_hmc(CONFIG, tmp_path, {"theory.boundary": "open"})
    assert_exact(result, "wilson_loop_1x2", "topological_susceptibility")


def test_twisted_heat_bath_is_trusted_unless_its_charge_freezes(tmp_path):
    assert_exact(lattice_flows.heatbath(CONFIG, tmp_path / "mixing"), "wilson_loop_1x2")
    overrides = {
        "theory.beta": 20,
        "theory.twist": [[0, 1, 0.5]],
        "heatbath.start": "cold",
        "heatbath.thermalisation": 200,
    }
    with record_compilations() as names:
        frozen = lattice_flows.heatbath(CONFIG, tmp_path / "frozen", overrides)
    assert names == []
    assert DiagnosticCode.FROZEN_TOPOLOGY in [each.code for each in frozen.diagnostics]


@pytest.mark.parametrize(
    ("twist", "charge", "is_unmixed"), [(0.5, 0.5, True), (0.1, 0.1, False), (0.1, -0.9, True)]
)
def test_constant_charge_passes_only_in_a_dominant_sector(twist, charge, is_unmixed):
    action = WilsonAction(U1, (4, 4), 30.0, PlaquetteWeights(twists=(twist,)))
    columns = {"plaquette": np.full(400, 0.98), "topological_charge": np.full(400, charge)}
    diagnosis = diagnose_chains(
        action, columns, ChainLayout(np.full(4, 100), np.zeros(4, bool)), ()
    )
    assert ("topological_charge" in diagnosis.unmixed_names) == is_unmixed


@pytest.mark.parametrize(
    ("weights", "expected_planes"),
    [
        (PlaquetteWeights(4.0), {"01"}),
        (PlaquetteWeights(0.25), {"02", "12"}),
        (PlaquetteWeights(0.25, is_open=True), set()),
    ],
)
def test_constant_flux_fails_in_planes_of_low_coupling(weights, expected_planes):
    action = WilsonAction(U1, (4, 4, 4), 1.5, weights)
    columns = dict.fromkeys(action.loop_weights, np.full(400, 0.8))
    columns |= dict.fromkeys(list_fluxes(U1, 3, weights), np.zeros(400))
    diagnosis = diagnose_chains(
        action, columns, ChainLayout(np.full(4, 100), np.zeros(4, bool)), ()
    )
    assert diagnosis.unmixed_names == {f"magnetic_flux_{plane}" for plane in expected_planes}
