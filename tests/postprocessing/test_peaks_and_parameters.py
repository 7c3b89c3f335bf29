"""Peaks, reweighting in parameters besides β, and reweighted values in pyerrors."""

import csv
import json

import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import ive
from typer.testing import CliRunner

import lattice_flows as lf
from lattice_flows.analysis.diagnostics import DiagnosticCode
from lattice_flows.cli import app
from tests.helpers import read_datasets

BETAS = 1.2, 2.0, 2.8
SITE_COUNT = 8
pytestmark = pytest.mark.usefixtures("quick_compiler")


def compute_log_z(beta):
    """Of U(1) on `SITE_COUNT` plaquettes, by its character expansion."""
    return np.log(np.sum(ive(np.arange(-20, 21), beta) ** SITE_COUNT))


def compute_specific_heat(beta, step=1e-3):
    values = [compute_log_z(beta + shift) for shift in (-step, 0, step)]
    return beta**2 * np.diff(values, 2)[0] / step**2 / SITE_COUNT


def sample_chains(run, seed, count=40_000, **theory):
    config = {
        "seed": seed,
        "theory": {"group": "u1", "lattice": [2, 4]} | theory,
        "sample": {"count": count, "save_every": 20},
        "heatbath": {"chains": 16, "over_relaxations": 0},
    }
    lf.heatbath(config, run)
    return run


def assert_agrees(estimate, expected, max_error):
    assert abs(estimate.value - expected) < 4 * estimate.error < 4 * max_error


@pytest.fixture(scope="module")
def runs(tmp_path_factory, quick_compiler):
    directory = tmp_path_factory.mktemp("betas")
    return [sample_chains(directory / str(i), i, beta=beta) for i, beta in enumerate(BETAS)]


@pytest.fixture(scope="module")
def exact_peak():
    optimum = minimize_scalar(lambda beta: -compute_specific_heat(beta), bounds=(1.2, 2.8))
    return optimum.x, -optimum.fun


def test_the_command_locates_the_peak_of_the_closed_form(runs, exact_peak, tmp_path):
    table, picture = tmp_path / "peak.csv", tmp_path / "peak.svg"
    arguments = ["reweight", *runs, "--peak=specific_heat", "--csv", table, "--plot", picture]
    output = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    values = json.loads(output.stdout)
    assert (output.exit_code, values["trusted"], values["seeds"]) == (0, True, [0, 1, 2])
    for key, expected, max_error in zip(("beta", "height"), exact_peak, (0.06, 0.02), strict=True):
        assert abs(values[key]["value"] - expected) < 4 * values[key]["error"] < 4 * max_error
    position, _ = csv.DictReader(table.read_text().splitlines())
    assert float(position["error"]) == values["beta"]["error"]
    assert json.loads(position["theory"]) == values["theory"]
    assert "specific heat" in picture.read_text()


def test_a_users_function_has_a_peak_along_any_parameter(runs, tmp_path):
    """In two dimensions, the anisotropy multiplies β."""
    (path := tmp_path / "mine.py").write_text(
        "def closeness(means):\n    return -((means['plaquette'] - 0.7) ** 2)\n"
    )
    overrides = {"theory.anisotropy": [0.8, 1.2], "observables.derived": [f"{path}:closeness"]}
    (peak,) = lf.find_peaks(runs[1], "closeness", overrides=overrides)
    optimum = minimize_scalar(
        lambda beta: (
            (0.3 + (compute_log_z(beta + 1e-4) - compute_log_z(beta - 1e-4)) / 2e-4 / SITE_COUNT)
            ** 2
        ),
        bounds=(1, 3),
    )
    assert peak.trusted
    assert peak.to_json()["beta"] == peak.beta.value == 2
    assert_agrees(peak.position, optimum.x / 2, 0.01)


def test_peaks_at_an_edge_are_untrusted_and_lattices_are_separate(runs, tmp_path):
    other = sample_chains(tmp_path / "other", 0, 4000, beta=0.5, lattice=[4, 4])
    below, beyond = lf.find_peaks([other, runs[0]], "specific_heat", [0.5, 1.3])
    assert (below.lattice, beyond.lattice) == ([2, 4], [4, 4])
    assert below.position.value == pytest.approx(1.3)
    assert beyond.position.value < 1.3
    for peak in below, beyond:
        assert [each.code for each in peak.result.diagnostics] == [DiagnosticCode.PEAK_AT_EDGE]
    output = CliRunner().invoke(app, ["reweight", str(other), "--peak=plaquette"])
    assert (output.exit_code, output.stdout.count("NOT TRUSTED")) == (3, 1)


@pytest.mark.parametrize(
    ("name", "betas", "overrides", "pattern"),
    [
        ("plaquete", None, {}, "'plaquete'"),
        ("plaquette", 2, {}, "beta = 2"),
        ("plaquette", [1, 2], {"theory.anisotropy": [1, 2]}, r"beta and theory\.anisotropy"),
        ("plaquette", None, {"theory.rectangle": -0.1}, r"theory\.rectangle"),
        ("plaquette", None, {"theory.parameters.h": 1}, r"theory\.parameters\.h"),
        ("plaquette", None, {"theory.twist": []}, r"theory\.twist"),
    ],
)
def test_invalid_requests_are_rejected(runs, name, betas, overrides, pattern):
    with pytest.raises(lf.InputError, match=pattern):
        lf.find_peaks(runs[0], name, betas, overrides=overrides)


def test_runs_that_differ_in_two_parameters_are_pooled(runs, tmp_path):
    stretched = sample_chains(tmp_path, 9, 10_000, beta=1.2, anisotropy=1.5)
    (point,) = lf.reweight([stretched, *runs], 1.5, overrides={"theory.anisotropy": 1.1})
    assert point.trusted
    assert point.theory["anisotropy"] == 1.1
    assert point.details["reference_theory"] == lf.analyze(runs[0]).theory
    difference = compute_log_z(1.65) - compute_log_z(1.2)
    assert_agrees(point.log_z_difference, difference, 0.005)
    assert_agrees(point.observables["specific_heat"], compute_specific_heat(1.65), 0.01)
    assert point.exact["log_z_difference"] == pytest.approx(difference)


def test_the_rectangle_coefficient_is_reweighted_to_wilsons_action(tmp_path):
    sample_chains(tmp_path, 1, 10_000, beta=1.0, lattice=[4, 4], rectangle=-0.02)
    (point,) = lf.reweight(tmp_path, overrides={"theory.rectangle": 0})
    assert point.trusted
    for name in ("plaquette", "specific_heat"):
        assert_agrees(point.observables[name], point.exact[name], 0.02)
    columns = read_datasets(tmp_path)
    plaquettes, rectangles = (columns[f"proposals/{name}"] for name in ("plaquette", "rectangle"))
    weights = np.exp(0.02 * 16 * (8 * (1 - plaquettes) - 2 * (1 - rectangles)))
    assert point.log_z_difference.value == pytest.approx(np.log(weights.mean()))


def test_reweighted_values_keep_their_errors_and_correlations_in_pyerrors(runs):
    (point,) = lf.reweight(runs, 1.7, thetas=0.5)
    for name in ("log_z_difference", "specific_heat", "mean_sign"):
        obs, expected = lf.to_pyerrors(runs, name, beta=1.7, theta=0.5), point.estimates[name]
        assert obs.value == pytest.approx(expected.value)
        assert obs.dvalue == pytest.approx(expected.error, rel=0.25)
    sampled = lf.to_pyerrors(runs[1], "plaquette")
    difference = lf.to_pyerrors(runs[1], "plaquette", {"theory.beta": 2}) - sampled
    difference.gamma_method()
    assert difference.dvalue < 1e-9 * sampled.dvalue
    (stored,) = lf.reweight(runs[1], 2.1, log_factor=lambda links: 0)
    obs = lf.to_pyerrors(runs[1], "plaquette", beta=2.1, log_factor=lambda links: 0)
    assert obs.dvalue == pytest.approx(stored.observables["plaquette"].error, rel=0.25)
    with pytest.raises(lf.InputError, match="beta"):
        lf.to_pyerrors(runs, "plaquette", theta=1)


def test_the_constants_at_zero_theta_are_not_frozen(runs):
    (point,) = lf.reweight(runs[0], thetas=0)
    for name, value in {"mean_sign": 1, "topological_charge_imaginary": 0}.items():
        mean = point.observables[name]
        assert (mean.value, mean.error, mean.frozen) == (value, 0, False)
