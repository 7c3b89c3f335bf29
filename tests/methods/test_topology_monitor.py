"""The topology monitor and the scales of SU(2) on 6⁴, the smallest lattice that has a monitor."""

import numpy as np
import pytest

import lattice_flows
from gauge.groups import SU2
from gauge.lattice import to_stored
from lattice_flows import Stopped
from lattice_flows.sampling.chains import chain_states, topology_monitor
from tests.gauge.flux_fields import build_flux_links
from tests.helpers import create_stopping_options, read_datasets

LATTICE = (6,) * 4
CONFIG = {
    "seed": 2,
    "theory": {"group": "su2", "lattice": list(LATTICE), "beta": 2.2},
    "heatbath": {"chains": 4, "thermalisation": 32, "sweeps": 8, "precision": "float32"},
    "sample": {"count": 80, "save_every": 2},
}


def list_codes(result):
    return result.to_json()["diagnostic_codes"]


@pytest.fixture(scope="module")
def mixing_run(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("monitor") / "run"
    assert lattice_flows.heatbath(CONFIG, run_directory).trusted
    return run_directory


def test_monitor_resumes_on_its_schedule(mixing_run, tmp_path, monkeypatch):
    """The first job ends within a monitored measurement, and the second is stopped."""
    monkeypatch.setattr(chain_states, "_CPU_UPDATES_PER_ITERATION", 1 << 22)
    monkeypatch.setattr(chain_states, "_GPU_UPDATES_PER_ITERATION", 1 << 22)
    lattice_flows.heatbath(CONFIG, tmp_path, {"sample.count": 34})
    with pytest.raises(Stopped):
        lattice_flows.heatbath(CONFIG, tmp_path, options=create_stopping_options(1))
    lattice_flows.heatbath(CONFIG, tmp_path)
    np.testing.assert_equal(read_datasets(tmp_path), expected := read_datasets(mixing_run))
    is_measured = expected["chain/smoothed_energy"].reshape(20, 4) > 0
    assert (np.isin(range(20), [0, 8, 16]) == is_measured.T).all()


def test_ensemble_without_a_monitor_is_extended_without_one(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(topology_monitor, "can_topology_freeze", lambda *_: False)
        lattice_flows.heatbath(CONFIG, tmp_path, {"sample.count": 4})
    assert lattice_flows.heatbath(CONFIG, tmp_path, {"sample.count": 8}).samples == 8
    assert "chain/smoothed_charge" not in read_datasets(tmp_path)


def test_chains_that_keep_their_charge_are_untrusted(tmp_path):
    np.save(tmp_path / "flux.npy", to_stored(SU2, build_flux_links(SU2, LATTICE, (1, 1))))
    overrides = {"theory.beta": 200, "heatbath.start": str(tmp_path / "flux.npy")}
    overrides |= {"heatbath.thermalisation": 4, "sample.count": 8, "sample.save_every": 0}
    assert "frozen_topology" in list_codes(
        lattice_flows.heatbath(CONFIG, tmp_path / "run", overrides)
    )
    charges = read_datasets(tmp_path / "run")["chain/smoothed_charge"]
    np.testing.assert_allclose(charges[:4], 2, atol=0.15)


def test_imported_chain_that_keeps_its_charge_is_untrusted(tmp_path):
    noise = SU2.compute_exponential(
        SU2.build_algebra_element(np.random.default_rng(0).normal(0, 0.3, (3, 4, *LATTICE, 12)))
    )
    flux_links = build_flux_links(SU2, LATTICE, (1, -1))
    links = tuple(SU2.multiply_elements(noise[:, :, mu], flux_links[mu]) for mu in range(4))
    np.save(tmp_path / "chain.npy", to_stored(SU2, links))
    overrides = {"theory.group": "su2", "theory.beta": 2.5}
    lattice_flows.import_configurations(tmp_path / "chain.npy", tmp_path / "run", overrides)
    assert "frozen_topology" in list_codes(lattice_flows.analyze(tmp_path / "run"))


def test_scales_are_measured_on_stored_links(mixing_run):
    result = lattice_flows.analyze(mixing_run, {"observables.scales": True})
    t0, t2_energy = result.observables["t0"], result.observables["t2_energy"]
    assert result.trusted
    assert t0.error < 0.05 * t0.value
    expected = np.interp(0.16875, t2_energy.value, t2_energy.coordinates)
    assert t0.value == pytest.approx(expected, rel=0.01)
    assert result.observables["topological_susceptibility"].error > 0
    assert "topological charge" in lattice_flows.report(mixing_run).read_text()
