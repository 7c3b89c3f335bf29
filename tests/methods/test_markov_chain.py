import json
import shutil

import numpy as np
import pytest
from flax import nnx

import lattice_flows
from gauge.actions import WilsonAction
from gauge.exact import exact_values
from gauge.groups import U1
from lattice_flows import InputError, Stopped, load_config
from lattice_flows.analysis.diagnostics import DiagnosticCode
from lattice_flows.postprocessing.check_references import build_reference_from_files
from lattice_flows.postprocessing.text_tables import format_curve_table
from tests.cluster import RunningJob, assert_is_a_prefix
from tests.helpers import (
    SMALL,
    compute_reference_plaquette,
    create_stopping_options,
    read_datasets,
    read_file_contents,
    set_optimisation,
)
from tests.reference import EXACT

# One lattice and number of chains serve most tests, so that little is compiled.
CHAINS = {
    "theory": {"group": "u1", "lattice": [8, 8], "beta": 2},
    "sample": {"count": 20_003, "save_every": 7},
    "heatbath": {"chains": 16},
}
NO_LINKS = {"sample.save_every": 0}


def compute_absolute_pull(mean, expected):
    return abs(mean.value - expected) / mean.error


def compute_wilson_exact_values(beta):
    return exact_values(WilsonAction(U1, (8, 8), beta))


@pytest.fixture(scope="module")
def chains(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("chains") / "run"
    lattice_flows.heatbath(CHAINS, run_directory)
    return run_directory


def test_chains_match_the_exact_values_and_give_no_log_z(chains):
    result, (*_, plaquette, charge_squared) = lattice_flows.heatbath(CHAINS, chains), EXACT[0]
    assert result.trusted
    assert compute_absolute_pull(result.observables["plaquette"], plaquette) < 3
    assert result.observables["plaquette"].error < 6e-4
    assert (
        compute_absolute_pull(result.observables["topological_charge_squared"], charge_squared) < 3
    )
    result_json = result.to_json()
    assert [result_json[key] for key in ("log_z", "free_energy_density", "ess")] == [None] * 3
    assert (result_json["samples"], result_json["chains"]) == (20_003, 16)
    assert result_json["link_updates_per_second"] > 1e5


def test_stored_links_are_the_measured_fields_in_a_random_gauge(chains):
    stored = read_datasets(chains)
    links, steps = stored["configurations/links"], stored["configurations/step"]
    np.testing.assert_array_equal(steps, np.arange(0, 20_003, 7))
    plaquettes = stored["proposals/plaquette"][stored["chain/proposal"]]
    np.testing.assert_allclose(
        compute_reference_plaquette("u1", links), plaquettes[steps], atol=1e-12
    )
    np.testing.assert_allclose(stored["proposals/action"], 128 * (1 - plaquettes))
    assert abs(np.cos(links).mean()) < 4 / np.sqrt(2 * links.size)


def test_postprocessing_accepts_a_heat_bath(chains, tmp_path):
    result, packed = lattice_flows.analyze(chains), lattice_flows.pack(chains, tmp_path / "p.h5")
    assert lattice_flows.analyze(packed).to_json() == result.to_json()
    assert "20,003 measurements" in lattice_flows.report(packed).read_text()
    extended = lattice_flows.analyze(packed, {"observables.wilson_loops": [[2, 1]]})
    assert (
        compute_absolute_pull(
            extended.observables["wilson_loop_2x1"], extended.exact["wilson_loop_2x1"]
        )
        < 3
    )
    pyerrors_observable = lattice_flows.to_pyerrors(chains, "topological_charge")
    assert pyerrors_observable.dvalue == pytest.approx(
        result.observables["topological_charge"].error, 0.25
    )
    with pytest.raises(InputError, match="no log_z"):
        lattice_flows.to_pyerrors(chains, "log_z")


def test_reweighting_gives_differences_of_log_z(chains, tmp_path):
    runs = [chains]
    for seed, beta in enumerate((2.4, 2.8, 0.3), 2):
        runs.append(tmp_path / str(seed))
        overrides = {"seed": seed, "theory.beta": beta, "sample.count": 6000}
        lattice_flows.heatbath(CHAINS, runs[-1], NO_LINKS | overrides)
    points = lattice_flows.reweight(runs[:3], [1.9, 2.2, 2.8])
    points += lattice_flows.reweight(chains, 2.1, log_factor=lambda links: 0)
    for point in points:
        expected = compute_wilson_exact_values(point.beta)
        assert point.trusted
        assert point.to_json()["log_z"] is None
        assert (
            compute_absolute_pull(
                point.log_z_difference, expected["log_z"] - compute_wilson_exact_values(2)["log_z"]
            )
            < 3.5
        )
        assert point.log_z_difference.error < 0.03
        assert compute_absolute_pull(point.observables["plaquette"], expected["plaquette"]) < 3.5
    assert "from beta = 2." in format_curve_table(points)
    (distant,) = lattice_flows.reweight([chains, runs[3]], 2)
    assert distant.diagnostics[0].code is DiagnosticCode.LOW_CHAIN_OVERLAP
    assert not lattice_flows.reweight(chains, 4)[0].trusted


def test_an_improved_action_reweights_with_its_rectangles(tmp_path):
    improved = NO_LINKS | {"theory.action": "symanzik", "theory.lattice": [4, 4]}
    lattice_flows.heatbath(CHAINS, tmp_path / "low", improved | {"theory.beta": 1.0})
    high = lattice_flows.heatbath(CHAINS, tmp_path / "high", improved | {"theory.beta": 1.2})
    actions = read_datasets(tmp_path / "high")["proposals/action"]
    assert high.observables["specific_heat"].value == pytest.approx(actions.var() / 16)
    (reweighted,) = lattice_flows.reweight(tmp_path / "low", 1.2)
    for name in ("plaquette", "rectangle", "specific_heat"):
        actual, direct = reweighted.observables[name], high.observables[name]
        assert abs(actual.value - direct.value) < 3 * np.hypot(actual.error, direct.error)


@pytest.mark.parametrize(
    ("overrides", "observable_name"),
    [
        ({"theory.beta": 20, "heatbath.thermalisation": 200}, "topological_charge_squared"),
        ({"theory.beta": 20, "heatbath.start": "cold", "sample.count": 64}, "topological_charge"),
        ({"heatbath.thermalisation": 0, "theory.beta": 9}, "plaquette"),
    ],
)
def test_frozen_or_unthermalised_chains_are_untrusted(
    tmp_path, monkeypatch, overrides, observable_name
):
    monkeypatch.setattr("lattice_flows.sampling.chains.thermalisation._MAX_TRIAL_SWEEPS", 128)
    result = lattice_flows.heatbath(CHAINS, tmp_path, NO_LINKS | {"sample.count": 3000} | overrides)
    assert result.diagnostics[0].code is DiagnosticCode.FROZEN_TOPOLOGY
    assert observable_name in result.diagnostics[0].message
    assert result.observables[observable_name].frozen
    assert result.observables["topological_susceptibility"].frozen
    assert not lattice_flows.reweight(tmp_path)[0].trusted


def test_stops_extensions_and_corrupt_states_give_the_uninterrupted_run(
    chains, tmp_path, monkeypatch
):
    monkeypatch.setattr("lattice_flows.sampling.chains.chain_batch._MAX_SWEEPS_PER_ITERATION", 12)
    for _ in range(6):
        with pytest.raises(Stopped):
            lattice_flows.heatbath(CHAINS, tmp_path, options=create_stopping_options(1))
    for count in (1001, 1003, 1500):
        assert lattice_flows.heatbath(CHAINS, tmp_path, {"sample.count": count}).samples == count
    (state,) = tmp_path.glob("chains/*")
    state.write_bytes(state.read_bytes()[:-500])
    lattice_flows.heatbath(CHAINS, tmp_path, {"sample.count": 2000})
    assert len(read_datasets(tmp_path)["chain/proposal"]) == 2000
    assert_is_a_prefix(tmp_path, read_datasets(chains))


def test_two_ranks_are_killed_and_one_resumes(chains, tmp_path):
    config, out = tmp_path / "chains.toml", tmp_path / "run"
    config.write_text(
        "".join(
            f"{name}.{key} = {json.dumps(value)}\n"
            for name, section in CHAINS.items()
            for key, value in section.items()
        )
    )
    arguments = "heatbath", config, "--out", out, "--save-seconds=0", "--set=sample.count=1e6"
    with RunningJob(2, *arguments, log=tmp_path / "log") as job:
        job.wait_until(lambda: any(out.glob("blocks/*.1-of-2.h5")))
    lattice_flows.heatbath(config, out)
    resumed = read_datasets(out)
    for name, values in read_datasets(chains).items():
        np.testing.assert_allclose(resumed[name][: len(values)], values, atol=1e-11)


class Haar(nnx.Module):
    def compute_log_q(self, links):
        return 0.0


@set_optimisation(False)
def test_a_4d_ensemble_is_exported_measured_and_weighted(tmp_path):
    theory = {"group": "su2", "lattice": [2, 2, 2, 4], "beta": 2.0}
    config = {"theory": theory, "sample": {"count": 40, "save_every": 13}}
    lattice_flows.heatbath(config, tmp_path, {"heatbath": {"chains": 8, "precision": "float32"}})
    recorded = read_datasets(tmp_path)["proposals/plaquette"][::13]
    for format in ("nersc", "ildg"):
        paths = lattice_flows.export(tmp_path, format, tmp_path / format)
        plaquettes = [lattice_flows.measure(path).plaquette for path in paths]
        np.testing.assert_allclose(plaquettes, recorded, atol=1e-6)

    reference = build_reference_from_files([tmp_path / "ildg"], load_config(config), Haar())
    np.testing.assert_allclose(reference.log_weights, -384 * (1 - recorded), atol=1e-4)
    with pytest.raises(InputError, match="and the run has su3"):
        build_reference_from_files(paths, load_config(config, {"theory.group": "su3"}), Haar())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"sample.target_error": 0.1}, "Set sample.count"),
        ({"theory.lattice": [8, 7]}, "multiples of 2"),
        ({"heatbath.chains": 1}, "one chain for two starts"),
        ({"theory.lattice": [64] * 4, "heatbath.chains": 60_000}, "of memory"),
    ],
)
def test_rejected_input_creates_no_directory(tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        lattice_flows.heatbath(CHAINS, tmp_path / "run", overrides)
    assert not (tmp_path / "run").exists()


def test_each_kind_of_run_directory_rejects_the_other(chains, run, tmp_path):
    chains = shutil.copytree(chains, tmp_path / "chains")
    before = read_file_contents(tmp_path)
    for call, message in (
        (lambda: lattice_flows.heatbath(CHAINS, run), "holds a flow's run"),
        (lambda: lattice_flows.run(SMALL, chains), "holds heat-bath chains"),
        (lambda: lattice_flows.TrainedModel(chains), "holds heat-bath chains"),
        (lambda: lattice_flows.analyze([chains, run]), "one is a heat bath"),
        (lambda: lattice_flows.heatbath(CHAINS, chains, {"heatbath.sweeps": 2}), "another run"),
    ):
        with pytest.raises(InputError, match=message):
            call()
    assert read_file_contents(tmp_path) == before
