"""The command `pressure`, against the 2D closed form. The runs share their compiled programs."""

import csv
import itertools
import json
import shutil
import tomllib

import h5py
import numpy as np
import pytest
from scipy.special import ive

import lattice_flows as lf
from lattice_flows.analysis.diagnostics import DiagnosticCode
from lattice_flows.config.pressure_planning import list_lattice_configs, plan_pressure
from tests.cluster import build_launcher_command
from tests.helpers import ROOT, read_file_contents, run_command

CONFIG_TEXT = """
[theory]
group = "u1"
lattice = [4, 2]
beta = 3.0
[sample]
target_error = 0.005
[path]
nodes = 16
"""
CONFIG = tomllib.loads(CONFIG_TEXT)


def compute_exact_pressure(beta, site_counts=(8, 16), time_extent=2):
    characters = ive(np.arange(-40, 41), beta)
    thermal, reference = (np.log(np.sum(characters**count)) / count for count in site_counts)
    return time_extent**2 * (thermal - reference)


def compute_pull(estimate, expected):
    return (estimate.value - expected) / estimate.error


def read_path(run):
    with h5py.File(run / "path.h5") as file:
        return [file["path"][name][...] for name in ("beta", "sweep_factors", "readings")]


def run_with_stops(overrides, run):
    """Stop after every iteration, and return the result and the number of stops."""
    poll_indices = itertools.count()
    options = lf.Options(lambda: "a test" if next(poll_indices) % 2 else None)
    for stop_count in itertools.count():
        try:
            return lf.compute_pressure(CONFIG, run, overrides, options), stop_count
        except lf.Stopped:
            assert not lf.get_status(run)[0]["is_complete"]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("pressure") / "run"
    return run_directory, lf.compute_pressure(CONFIG, run_directory)


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "run")


def test_the_curve_and_its_derivative_agree_with_the_closed_form(finished):
    run_directory, result = finished
    assert result.trusted
    assert result.is_complete
    assert 0.004 < result.pressure.error <= 0.005
    for beta, point in list(result.points.items())[1:]:
        lower, value, upper = (compute_exact_pressure(beta + step) for step in (-1e-5, 0, 1e-5))
        assert abs(compute_pull(point["pressure"], value)) < 4
        assert abs(compute_pull(point["pressure_derivative"], (upper - lower) / 2e-5)) < 4

    values = json.loads(json.dumps(result.to_json(), allow_nan=False))
    assert values["pressure"] == {"value": result.pressure.value, "error": result.pressure.error}
    assert values["curve"][-1].items() <= values.items()
    assert (values["curve"][0]["beta"], values["curve"][0]["pressure"]["value"]) == (0, 0)
    assert values["curve"][1]["beta"] == values["path"]["first_beta"] > 1
    assert values["exact_pressure"] == pytest.approx(compute_exact_pressure(3.0))
    assert (values["theory"]["lattice"], values["reference_lattice"]) == ([4, 2], [4, 4])
    assert values["path"]["sweep_factors"] in ([2, 1], [3, 1])
    assert lf.analyze(run_directory) == result
    assert lf.get_status(run_directory)[0]["is_complete"]


def test_a_stopped_run_equals_an_uninterrupted_one(finished, tmp_path):
    result, stop_count = run_with_stops(None, tmp_path)
    assert stop_count > 5
    assert result.points == finished[1].points
    np.testing.assert_equal(read_path(tmp_path), read_path(finished[0]))


def test_a_smaller_target_extends_the_run_until_the_extrapolation_limits_it(run):
    before = lf.analyze(run).details["path"]
    result = lf.compute_pressure(CONFIG, run, {"sample.target_error": 0.004})
    assert result.pressure.error <= 0.004
    assert result.details["path"]["sweeps"] > before["sweeps"]
    with pytest.raises(lf.InputError, match=r"out of reach.*pressure\.extrapolate"):
        lf.compute_pressure(CONFIG, run, {"sample.target_error": before["extrapolation_error"]})
    assert lf.analyze(run).points == result.points
    assert not lf.analyze(run).is_complete


def test_the_interaction_measure_covers_the_range_of_the_beta_function(run, tmp_path):
    overrides = {"pressure.beta_function": [[3, -6], [2, -4]]}
    result = lf.analyze(run, overrides)
    assert lf.compute_pressure(CONFIG, run, overrides).points == result.points
    for beta, point in result.points.items():
        assert ("interaction_measure" in point) == (beta >= 2)
        if measure := point.get("interaction_measure"):
            assert measure.value == pytest.approx(2 * beta * point["pressure_derivative"].value)
            assert measure.error == pytest.approx(2 * beta * point["pressure_derivative"].error)
    lf.write_csv(result, table := tmp_path / "table.csv")
    rows = csv.DictReader(table.read_text().splitlines())
    assert [row["name"] for row in rows] == list(result.estimates)
    assert lf.report(run).read_text().count("<img") == 5


@pytest.mark.parametrize(
    ("overrides", "start", "name"),
    [
        ({"pressure.extrapolate": False}, 0, "pressure"),
        ({"path.from_beta": 2.0}, 2, "pressure_difference"),
    ],
)
def test_paths_without_an_extrapolation(overrides, start, name, tmp_path):
    result = lf.compute_pressure(CONFIG, tmp_path, overrides | {"sample.count": 8000})
    assert result.trusted
    assert result.is_complete
    assert (result.details["path"]["first_beta"], len(result.curve)) == (start, 16)
    expected = compute_exact_pressure(3.0) - compute_exact_pressure(start)
    assert abs(compute_pull(result.estimates[name], expected)) < 4
    assert result.exact[name] == pytest.approx(expected)
    assert (result.to_json()["pressure"] is None) == bool(start)


def test_a_smaller_reference_lattice_gets_more_sweeps(tmp_path):
    overrides = {"theory.lattice": [4, 4], "pressure.reference_lattice": [4, 2]}
    result = lf.compute_pressure(CONFIG, tmp_path, overrides | {"sample.target_error": 0.03})
    assert result.details["path"]["sweep_factors"] == [1, 2]
    assert abs(compute_pull(result.pressure, compute_exact_pressure(3.0, (16, 8), 4))) < 4


@pytest.mark.usefixtures("quick_compiler")
def test_odd_extents_use_hmc_and_resume_its_tuning(tmp_path):
    overrides = {"theory.lattice": [3, 2], "sample.count": 100, "path.nodes": 8}
    result = lf.compute_pressure(CONFIG, tmp_path / "whole", overrides)
    assert (result.method, result.trusted) == ("integration", True)
    assert abs(compute_pull(result.pressure, compute_exact_pressure(3.0, (6, 9)))) < 4
    assert run_with_stops(overrides, tmp_path / "stopped")[0].points == result.points


def test_a_frozen_charge_is_untrusted(tmp_path):
    overrides = {"theory.beta": 6.0, "pressure.reference_lattice": [8, 8], "sample.count": 10_000}
    result = lf.compute_pressure(CONFIG, tmp_path, overrides)
    assert [each.code for each in result.diagnostics] == [DiagnosticCode.FROZEN_PATH_FLUX]


def test_two_ranks_give_the_same_pressure(finished, tmp_path):
    (config := tmp_path / "pressure.toml").write_text(CONFIG_TEXT)
    arguments = "pressure", config, "--out", tmp_path / "run"
    outcome = run_command(*arguments, launcher=build_launcher_command(2))
    assert outcome.returncode == 0, outcome.stderr
    assert outcome.stdout.split()[:4] == ["beta", "pressure", "pressure", "derivative"]
    for actual, expected in zip(read_path(tmp_path / "run"), read_path(finished[0]), strict=True):
        np.testing.assert_allclose(actual[:8], expected[:8], atol=1e-6)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"theory.lattice": [4, 4]}, "the pressure is 0"),
        ({"pressure.reference_lattice": [2, 4]}, "the pressure is 0"),
        ({"pressure.reference_lattice": [4, 4, 4]}, "must have 2 extents"),
        ({"pressure.reference_lattice": [4, 1]}, r"reference_lattice = \[4, 1\] is invalid"),
        ({"pressure.reference_lattice": [4, 6]}, "holds another run"),
        ({"pressure.beta_function": [[2, 4]]}, "must be negative"),
        ({"pressure.beta_function": [[2, -4], [2, -5]]}, "each beta once"),
        ({"theory.beta": 0}, "no path"),
        ({"theory.boundary": "open"}, "theory.boundary = 'open'"),
        ({"theory.fermions": {"kind": "wilson", "flavours": 2, "kappa": 0.2}}, "theory.fermions"),
        ({"path.from": {"beta": 1.0}}, r"\[path.from\]"),
        ({"sample.method": "flow"}, "thermodynamic integration"),
        ({"sample.method": "controlled-integration", "theory.lattice": [4, 3]}, "heat bath"),
    ],
)
def test_rejected_input_changes_no_file(finished, overrides, message):
    before = read_file_contents(finished[0])
    with pytest.raises(lf.InputError, match=message):
        lf.compute_pressure(CONFIG, finished[0], overrides)
    assert read_file_contents(finished[0]) == before


def test_commands_that_need_an_ensemble_reject_a_pressure(run, finished, tmp_path):
    for call in (
        lambda: lf.run(CONFIG, run),
        lambda: lf.sample(run),
        lambda: lf.check(run),
        lambda: lf.reweight(run, 3.0),
        lambda: lf.pack(run, tmp_path / "pack.h5"),
        lambda: lf.to_pyerrors(run, "pressure"),
        lambda: lf.analyze([run, finished[0]]),
        lambda: lf.analyze(run, {"observables.polyakov_loop": True}),
    ):
        with pytest.raises(lf.InputError, match="a pressure"):
            call()


def test_the_shipped_config_has_independent_lattices():
    config = plan_pressure(lf.load_config(ROOT / "configs/su3-pressure.toml"), None)
    thermal, reference = list_lattice_configs(config).values()
    assert reference.theory.lattice == (16,) * 4
    assert len({config.seed, thermal.seed, reference.seed}) == 3


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, "float32"),
        ({"pressure.allow_float32": False}, "float64"),
        ({"sample.target_error": 5e-5}, "float64"),
        ({"sample.count": 1000}, "float64"),
    ],
)
def test_float32_needs_a_target_far_above_its_rounding(overrides, expected):
    config = plan_pressure(lf.load_config(CONFIG, overrides), None)
    assert config.heatbath.precision == expected
    resumed = plan_pressure(
        lf.load_config(lf.load_config(CONFIG, overrides), {"sample.target_error": 1e-3}), config
    )
    assert resumed.heatbath.precision == expected
