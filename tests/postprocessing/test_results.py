"""Replica pooling, reweighting and export, on stored runs."""

import csv
import dataclasses
import json
import re
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logsumexp
from typer.testing import CliRunner

import lattice_flows
from lattice_flows import InputError, analyze, load_config, reweight
from lattice_flows.analysis.diagnostics import DiagnosticCode
from lattice_flows.cli import app
from lattice_flows.config.parameter_values import parse_value_range, validate_values
from lattice_flows.config.theory import MAX_BETA
from lattice_flows.postprocessing.result_export import to_pyerrors, write_csv
from lattice_flows.postprocessing.text_tables import format_result_table
from lattice_flows.storage.hdf5 import store_json
from tests.helpers import ROOT, compute_reference_plaquette, read_datasets


@pytest.fixture(scope="module")
def replica_run(finished_run, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("replica")
    lattice_flows.sample(finished_run, run_directory, {"seed": 4, "sample.count": 2500})
    return run_directory


@pytest.fixture(scope="module")
def higher_beta_run(finished_run, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("higher_beta")
    lattice_flows.sample(finished_run, run_directory, {"seed": 5, "theory.beta": 1.7})
    return run_directory


def overwrite_config(run, config):
    with h5py.File(run / "ensemble.h5", "r+") as file:
        file.attrs["config"] = load_config(config).model_dump_json()
        del file["attributes"]
        store_json(file, "attributes", dict(file.attrs))


def test_replicas_pool_proposals_and_chains(finished_run, replica_run):
    result, stored = (
        analyze([finished_run, replica_run]),
        [read_datasets(finished_run), read_datasets(replica_run)],
    )
    log_weights = np.concatenate(
        [-each["proposals/action"] - each["proposals/log_q"] for each in stored]
    )
    actions = np.concatenate([each["proposals/action"][each["chain/proposal"]] for each in stored])
    assert (result.samples, result.trusted) == (6500, True)
    assert result.log_z.value == pytest.approx(logsumexp(log_weights) - np.log(6500), abs=1e-12)
    assert result.observables["specific_heat"].value == pytest.approx(actions.var() / 15, abs=1e-12)
    single_run_error = analyze(finished_run).observables["plaquette"].error
    assert result.observables["plaquette"].error == pytest.approx(
        single_run_error * np.sqrt(4000 / 6500), rel=0.1
    )


def test_incompatible_runs_are_rejected(finished_run, run, higher_beta_run):
    with pytest.raises(InputError, match="share a random stream"):
        analyze([finished_run, run])
    with pytest.raises(InputError, match=r"theory\.beta is 1\.5 in .* but 1\.7"):
        analyze([finished_run, higher_beta_run])
    overwrite_config(run, {"seed": 3, "theory": {"group": "u1", "lattice": [3, 5], "beta": 2}})
    with pytest.raises(InputError, match="share a random stream"):
        reweight([finished_run, run], 1.6)
    overwrite_config(run, {"seed": 9, "theory": {"group": "u1", "lattice": [5, 3], "beta": 2}})
    with pytest.raises(InputError, match=r"theory\.lattice"):
        reweight([finished_run, run], 1.6)


def test_a_target_has_a_free_energy_and_no_coupling(run, replica_run, tmp_path):
    other = shutil.copytree(replica_run, tmp_path / "other")
    target = {"space": "torus", "dim": 2, "energy": "model.py:energy"}
    overwrite_config(run, {"seed": 1, "target": target})
    overwrite_config(other, {"seed": 2, "target": target})
    result = analyze([run, other])
    values = result.to_json()
    assert values["free_energy"] == {"value": -result.log_z.value, "error": result.log_z.error}
    assert "free_energy_density" not in values
    assert "free energy" in format_result_table(result)
    with pytest.raises(InputError, match="no beta"):
        reweight(run, 1)
    overwrite_config(other, {"seed": 2, "target": target | {"parameters": {"b": 2}}})
    with pytest.raises(InputError, match=r"target\.parameters"):
        analyze([run, other])


def test_trusted_curve_points_match_exact_values(finished_run, replica_run, higher_beta_run):
    curve = reweight([finished_run, higher_beta_run, replica_run], [*np.linspace(0, 5, 26), 1000])
    trusted = [point for point in curve if point.trusted]
    assert trusted[0].beta < 1.5 < 1.7 < trusted[-1].beta
    assert not any(curve[index].trusted for index in (0, -2, -1))
    for point in trusted:
        for name, exact in point.exact.items():
            assert abs(point.estimates[name].value - exact) < 4 * point.estimates[name].error


def test_an_unreliable_run_makes_every_point_untrusted(finished_run, tmp_path):
    lattice_flows.sample(finished_run, tmp_path, {"seed": 6, "sample.count": 12})
    (point,) = reweight([finished_run, tmp_path], 1.5)
    assert point.diagnostics[0].code == DiagnosticCode.LOW_EFFECTIVE_COUNT
    assert point.doubts[0].startswith(str(tmp_path))


def test_a_factor_that_changes_the_coupling_gives_that_coupling(finished_run, replica_run):
    runs = [finished_run, replica_run]
    (direct,) = reweight(runs, 1.7)
    (scalar,) = reweight(
        runs, scalar_log_factor=lambda observables: -3 * (1 - observables["plaquette"])
    )
    (linked,) = reweight(
        runs, log_factor=lambda links: -3 * (1 - compute_reference_plaquette("u1", links[None])[0])
    )
    assert vars(scalar.log_z) == pytest.approx(vars(direct.log_z), rel=1e-9)
    assert linked.trusted
    assert not linked.exact
    for name in ("log_z", "plaquette"):
        actual = linked.estimates[name]
        assert abs(actual.value - direct.exact[name]) < 4 * actual.error
        assert actual.error == pytest.approx(np.sqrt(7) * direct.estimates[name].error, rel=0.25)


def test_a_constant_factor_keeps_the_error_of_z(finished_run):
    plain, (doubled,) = (
        analyze(finished_run),
        reweight(finished_run, log_factor=lambda _: np.log(2)),
    )
    assert doubled.log_z.value == pytest.approx(plain.log_z.value + np.log(2), abs=1e-12)
    assert doubled.log_z.error == pytest.approx(plain.log_z.error, rel=0.2)


@pytest.mark.parametrize(("value", "message"), [(np.nan, "NaN"), (1j, "real"), ([0, 1], "shape")])
def test_an_invalid_factor_is_rejected(finished_run, value, message):
    with pytest.raises(InputError, match=message):
        reweight(finished_run, log_factor=lambda _: value)


def test_a_factor_of_zero_is_untrusted(finished_run):
    (point,) = reweight(finished_run, log_factor=lambda _: -np.inf)
    assert (point.trusted, point.to_json()["log_z"]["value"]) == (False, None)


def test_pyerrors_finds_the_same_errors(run, replica_run, tmp_path):
    runs = [run, shutil.copytree(replica_run, tmp_path / "replica")]
    loops = {"observables.wilson_loops": [[1, 1]]}
    result = analyze(runs, loops)
    obs_by_name = {
        name: to_pyerrors(runs, name, loops)
        for name in ("log_z", "plaquette", "specific_heat", "wilson_loop_1x1")
    }
    for name, obs in obs_by_name.items():
        assert obs.value == pytest.approx(result.estimates[name].value, abs=1e-12)
        assert obs.dvalue == pytest.approx(result.estimates[name].error, rel=0.05)
        assert obs.names == ["u1_3x5_b1.5|r3", "u1_3x5_b1.5|r4"]
    assert obs_by_name["wilson_loop_1x1"].idl["u1_3x5_b1.5|r4"] == range(1, 2501, 7)
    with pytest.raises(InputError, match="frozen"):
        to_pyerrors(runs, "polyakov_correlator_0", {"observables.polyakov_distances": [0]})
    with pytest.raises(InputError, match="plaquette"):
        to_pyerrors(runs, "plaquete")


def test_csv_keeps_numbers_exact_and_names_as_text(finished_run, tmp_path):
    result = analyze(finished_run)
    mean = result.observables["plaquette"]
    write_csv(
        dataclasses.replace(result, observables={"nan": mean, "=1+1": mean}), tmp_path / "a.csv"
    )
    text = (tmp_path / "a.csv").read_text()
    rows = {row["name"]: row for row in csv.DictReader(text.splitlines())}
    assert list(rows) == ["log_z", "free_energy_density", "nan", "'=1+1"]
    assert '"nan"' in text
    assert float(rows["nan"]["error"]) == mean.error
    assert float(rows["log_z"]["exact"]) == result.exact["log_z"]


def test_reweight_and_analyze_commands(finished_run, replica_run, tmp_path):
    def invoke_cli(*arguments):
        return CliRunner().invoke(app, [*map(str, arguments)])

    table, picture = tmp_path / "curve.csv", tmp_path / "curve.svg"
    near = invoke_cli(
        "reweight", finished_run, "--beta=1.4:1.6:3", "--csv", table, "--plot", picture
    )
    assert (near.exit_code, near.stdout.count("NOT TRUSTED")) == (0, 0)
    assert {row["beta"] for row in csv.DictReader(table.read_text().splitlines())} == {
        "1.4",
        "1.5",
        "1.6",
    }
    assert "specific heat" in picture.read_text()
    far = invoke_cli("reweight", finished_run, "--beta=9", "--beta=1.5", "--json")
    assert [(each["beta"], each["trusted"]) for each in json.loads(far.stdout)] == [
        (9, False),
        (1.5, True),
    ]
    assert far.exit_code == 3
    assert "1 of 2" in far.stderr
    assert (
        json.loads(invoke_cli("analyze", finished_run, replica_run, "--json").stdout)["samples"]
        == 6500
    )
    assert "ends in .csv" in str(invoke_cli("analyze", "--csv", "packed.h5", replica_run).exception)


def parse_betas(text):
    return validate_values("beta", parse_value_range("--beta", text), 0, MAX_BETA)


@pytest.mark.parametrize("text", ["nan", "-1", "2,7", "1:2", "1:2:1", "1:inf:3", "1:2:99999999999"])
def test_invalid_beta_values_are_rejected(text):
    with pytest.raises(InputError, match="beta"):
        parse_betas(text)


@given(st.floats(0, 1000), st.floats(0, 1000), st.integers(2, 200))
def test_a_beta_range_is_evenly_spaced(first, last, count):
    actual = parse_betas(f"{first}:{last}:{count}")
    np.testing.assert_allclose(actual, np.linspace(first, last, count), atol=1e-11)


def test_the_reweighting_script_runs_and_restores_the_jax_config(
    finished_run, higher_beta_run, tmp_path
):
    program = f"""
import runpy, jax
runpy.run_path({str(ROOT / "jobs" / "reweight.py")!r})
assert not jax.config.jax_enable_x64
"""
    command_line = [sys.executable, "-c", program, finished_run, higher_beta_run]
    process = subprocess.run(
        command_line, cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert (process.returncode, process.stderr) == (0, "")
    assert "100 of 100 points are trusted" in process.stdout
    assert {path.name for path in tmp_path.iterdir()} == {"curve.csv", "curve.png"}


def test_the_examples_of_the_manual(run, monkeypatch):
    monkeypatch.chdir(run.parent)
    pages = (ROOT / "docs" / f"{name}.md" for name in ("analysis", "errors", "reweighting"))
    page, names = "".join(each.read_text() for each in pages), {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.S)), names)
    assert names["with_matter"].trusted
    assert names["trivial_sector"].observables["topological_charge"].frozen
