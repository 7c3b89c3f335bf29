"""Differences of log Z from `[path.from]`, in 2D U(1), against sums of Bessel functions."""

import contextlib
import json
import shutil

import numpy as np
import pytest
from scipy.special import ive

import lattice_flows as lf
from lattice_flows.analysis.diagnostics import DiagnosticCode
from lattice_flows.analysis.sector_diagnosis import SectorDiagnosis
from lattice_flows.analysis.steep_integrand import diagnose_steps
from lattice_flows.postprocessing.path_flux import diagnose_flux_along_path
from tests.helpers import create_stopping_options

pytestmark = pytest.mark.usefixtures("quick_compiler")

CONFIG = {
    "theory": {"group": "u1", "lattice": [6, 6], "beta": 3.0, "twist": [[0, 1, 0.3]]},
    "path": {"from": {"twist": []}, "nodes": 12},
    "sample": {"target_error": 0.01, "save_every": 0},
}


def compute_exact_log_z(beta, twist=0.0, site_count=36):
    charges = np.arange(-40, 41)
    return np.log(ive(charges, beta) ** site_count @ np.cos(2 * np.pi * twist * charges))


def assert_agreement(estimate, expected, max_error):
    assert abs(estimate.value - expected) < 4 * estimate.error < 4 * max_error


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("difference") / "run"
    return run_directory, lf.run(CONFIG, run_directory)


def test_twist_free_energy(finished):
    run_directory, result = finished
    expected = compute_exact_log_z(3, 0.3) - compute_exact_log_z(3)
    assert result.trusted
    assert_agreement(result.log_z_difference, expected, 0.01)
    output = json.loads(json.dumps(result.to_json(), allow_nan=False))
    assert output["log_z"] is None
    assert output["exact_log_z_difference"] == pytest.approx(expected)
    assert output["curve"][-1] == {"fraction": 1, "log_z_difference": output["log_z_difference"]}
    assert output["reference_theory"] | {"twist": [[0, 1, 0.3]]} == output["theory"]
    assert "difference of log Z along the path" in lf.report(run_directory).read_text()

    (reweighted,) = lf.reweight(run_directory, [3.05])
    expected = compute_exact_log_z(3.05, 0.3) - compute_exact_log_z(3)
    assert_agreement(reweighted.log_z_difference, expected, 0.02)
    assert reweighted.exact["log_z_difference"] == pytest.approx(expected)


def test_stopped_run_resumes_like_an_uninterrupted_one(finished, tmp_path):
    results = []
    while not results:
        with contextlib.suppress(lf.Stopped):
            results.append(lf.run(CONFIG, tmp_path, options=create_stopping_options(3)))
    assert results[0].curve == finished[1].curve


def test_another_start_is_another_run_and_no_replica(finished, tmp_path):
    overrides = {"path.from.twist": [[0, 1, -0.4]], "seed": 5}
    copy = shutil.copytree(finished[0], tmp_path / "copy")
    with pytest.raises(lf.InputError, match=r"path\.from is"):
        lf.run(CONFIG, copy, overrides)
    result = lf.run(CONFIG, tmp_path / "other", overrides)
    expected = compute_exact_log_z(3, 0.3) - compute_exact_log_z(3, -0.4)
    assert_agreement(result.log_z_difference, expected, 0.01)
    with pytest.raises(lf.InputError, match=r"path\.from differs"):
        lf.analyze([copy, tmp_path / "other"])


def test_frozen_topology_is_untrusted(tmp_path):
    overrides = {"theory.beta": 30, "sample.count": 1000, "heatbath.thermalisation": 64}
    result = lf.run(CONFIG, tmp_path, overrides)
    codes = {each.code for each in result.diagnostics}
    assert codes & {DiagnosticCode.UNMIXED_PATH_CHAINS, DiagnosticCode.FROZEN_PATH_FLUX}


@pytest.mark.parametrize(
    ("end_boundary", "start_boundary", "beta", "is_end_mobile", "is_trusted"),
    [
        ("open", "periodic", 12, True, False),
        ("open", "periodic", 3, True, True),
        ("periodic", "open", 12, True, True),
        ("periodic", "open", 12, False, False),
    ],
)
def test_ensemble_is_no_evidence_for_the_flux_of_a_stiffer_start(
    end_boundary, start_boundary, beta, is_end_mobile, is_trusted
):
    theory = {"group": "u1", "lattice": [8, 8], "beta": beta, "boundary": end_boundary}
    config = lf.load_config({"theory": theory}, {"path.from.boundary": start_boundary})
    diagnosis = SectorDiagnosis(set(), set(), set(), is_end_mobile)
    codes = [each.code for each in diagnose_flux_along_path(config, 0.01, diagnosis)]
    assert codes == ([] if is_trusted else [DiagnosticCode.FROZEN_PATH_FLUX])


@pytest.mark.parametrize(
    ("width", "variance", "is_step"), [(0.005, 1e-4, True), (0.005, 1, False), (0.05, 1e-4, False)]
)
def test_only_a_significant_unresolved_step_is_untrusted(width, variance, is_step):
    fractions = np.array([0, 0.2, 0.4, 0.46, 0.48, 0.5, 0.52, 0.54, 0.6, 0.8, 1])
    values = -np.tanh((fractions - 0.5) / width)
    codes = [each.code for each in diagnose_steps(fractions, values, np.full(11, variance))]
    assert codes == [DiagnosticCode.UNRESOLVED_ENERGY_JUMP] * is_step


def test_start_with_zero_action_gives_log_z_too(tmp_path):
    result = lf.run(CONFIG, tmp_path, {"path.from.beta": 0, "sample.count": 1000})
    assert result.log_z == result.log_z_difference
    assert_agreement(result.log_z, compute_exact_log_z(3, 0.3), 0.2)


def test_hmc_removes_a_users_term(tmp_path):
    """The term is the Wilson action itself, so it adds h to β."""
    (tmp_path / "term.py").write_text(
        "import jax.numpy as jnp\n"
        "def wilson(links, h):\n"
        "    x, y = links\n"
        "    angles = x + jnp.roll(y, -1, 0) - jnp.roll(x, -1, 1) - y\n"
        "    return h * (1 - jnp.cos(angles)).sum()\n"
    )
    start = {"terms": [f"{tmp_path}/term.py:wilson"], "parameters": {"h": 1.0}, "beta": 0.5}
    config = {
        "theory": {"group": "u1", "lattice": [2, 2], "beta": 1.0},
        "path": {"from": start, "nodes": 8},
        "sample": {"target_error": 0.015, "save_every": 0},
    }
    result = lf.run(config, tmp_path / "run")
    assert (result.trusted, result.method) == (True, "integration")
    expected = compute_exact_log_z(1, site_count=4) - compute_exact_log_z(1.5, site_count=4)
    assert_agreement(result.log_z_difference, expected, 0.015)
    assert "log_z_difference" not in result.exact
