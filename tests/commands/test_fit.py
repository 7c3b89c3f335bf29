"""`fit_density`, on points from a known density."""

import functools

import jax
import numpy as np
import pytest
from scipy import stats

import lattice_flows
from gauge import compiler
from lattice_flows import InputError, Stopped
from lattice_flows.manifolds import Torus
from lattice_flows.training.density.split import estimate_mean, split_points
from tests.helpers import clear_program_caches, create_stopping_options, read_file_contents

pytestmark = pytest.mark.usefixtures("quick_compiler")

# A ring that one component cannot fit, so that kernels are added.
OVERRIDES = {
    "model.base_components": 1,
    "model.layers": 1,
    "model.width": 4,
    "model.bins": 2,
    "train.steps": 40,
    "train.batch": 256,
}
RING = stats.vonmises(30, loc=1.5)


def sample_points(row_count, seed):
    """Return angles `[row, 2]` whose difference has the density `RING`."""
    rng = np.random.default_rng(seed)
    first = rng.uniform(0, 2 * np.pi, row_count)
    return np.column_stack([first, first - RING.rvs(row_count, random_state=rng)]) % (2 * np.pi)


def compute_log_p(points):
    return RING.logpdf(points[:, 0] - points[:, 1]) + np.log(2 * np.pi)


POINTS, TEST_POINTS = sample_points(500, 0), sample_points(1000, 1)


def fit_points(points, run, **arguments):
    return lattice_flows.fit_density(points, run, "torus", overrides=OVERRIDES, **arguments)


@pytest.fixture(scope="module")
def fitted_run(tmp_path_factory, quick_compiler):
    """The directory, the result, and the CUDA module of each program."""
    run, modules = tmp_path_factory.mktemp("fit") / "run", []
    with pytest.MonkeyPatch.context() as patch:
        if jax.default_backend() == "cpu":
            from tests.test_cuda_lowering import LoweringProgram

            lower = functools.partial(LoweringProgram, compiler.compile_function, modules)
            patch.setattr(compiler, "compile_function", lower)
            clear_program_caches()
        return run, fit_points(POINTS, run, test=np.vstack([TEST_POINTS, POINTS[:5]])), modules


def test_fit_is_close_to_the_true_density(fitted_run):
    _, result, _ = fitted_run
    assert 0 < compute_log_p(TEST_POINTS).mean() - result.new_test_log_density.value < 0.3
    assert (result.test_rows, result.repeated_test_rows, result.kernels) == (1005, 5, 2000)
    assert set(result.to_json()["test_log_density"]) == {"value", "error"}


def test_programs_lower_for_cuda(fitted_run):
    _, _, modules = fitted_run
    assert len(modules) >= 5 or jax.default_backend() != "cpu"
    assert not any("callback" in module for module in modules)


def test_trained_model_is_normalised_and_matches_its_samples(fitted_run):
    """The mean of p/q over samples of q is 1."""
    model = lattice_flows.TrainedModel(fitted_run[0])
    samples, log_weights = model.draw(64**2, seed=1)
    ratios = np.exp(compute_log_p(samples) - model.log_q(samples))
    assert abs(ratios.mean() - 1) < 4 * stats.sem(ratios) < 0.06
    assert not log_weights.any()


def test_interrupted_fit_of_reordered_rows_gives_the_same_model(fitted_run, tmp_path):
    _, expected, _ = fitted_run
    with pytest.raises(Stopped):
        fit_points(POINTS[::-1], tmp_path, options=create_stopping_options(6))
    assert not lattice_flows.get_status(tmp_path)[0]["is_complete"]
    actual = fit_points(POINTS[::-1], tmp_path)
    assert actual.validation_log_density == expected.validation_log_density
    assert lattice_flows.get_status(tmp_path)[0]["is_complete"]


def test_picture_and_report_are_written(fitted_run, monkeypatch):
    run, result, _ = fitted_run
    monkeypatch.setattr("lattice_flows.analysis.point_plots._PIXEL_COUNT", 64)
    assert lattice_flows.picture(run).read_bytes().startswith(b"\x89PNG")
    assert f"{result.test_log_density.value:.4f}" in lattice_flows.report(run).read_text()


def test_invalid_input_changes_nothing(fitted_run, tmp_path):
    run, *_ = fitted_run
    contents = read_file_contents(run)
    with pytest.raises(InputError, match=r"data\.sha256"):
        fit_points(POINTS + 0.1, run)
    with pytest.raises(InputError, match="lattice-flows fit"):
        lattice_flows.sample(run)
    assert read_file_contents(run) == contents
    for points, arguments, message in (
        (POINTS[:19], {}, "19 distinct points"),
        (POINTS, {"test": POINTS[:, 0]}, "--test has points in 1 dimensions"),
        (POINTS, {"overrides": {"train.loss": "path"}}, "train.loss does not apply"),
    ):
        with pytest.raises(InputError, match=message):
            lattice_flows.fit_density(points, tmp_path / "run", "torus", **arguments)
    assert not (tmp_path / "run").exists()


def test_copies_stay_on_one_side_of_the_split_and_are_displaced():
    grid = np.arange(100) * 2 * np.pi / 100
    split = split_points(Torus(1), np.tile(grid, 3)[None], 0.2, seed=0)
    training, validation = (np.isin(grid, each) for each in (split.training, split.validation))
    assert (training != validation).all()
    assert (validation.sum(), split.validation.size) == (20, 60)
    assert len(np.unique(np.hstack([split.training, split.validation]))) == 300


def test_error_counts_copies_once():
    values = np.random.default_rng(0).normal(size=50)
    actual = estimate_mean(np.tile(values, 4), np.tile(np.arange(50), 4))
    assert actual == pytest.approx((values.mean(), stats.sem(values)))
