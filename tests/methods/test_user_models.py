"""Runs of users' models, losses and training data."""

import shutil

import jax
import numpy as np
import pytest
from scipy.special import iv

import lattice_flows
from lattice_flows import InputError, Stopped, TrainedModel
from lattice_flows.config.planning import plan_run
from tests.helpers import ROOT, create_stopping_options, read_datasets

pytestmark = pytest.mark.usefixtures("quick_compiler")

MODELS = ROOT / "tests/training/user_models.py"
OVERRIDES = {
    "theory.lattice": [2, 4],
    "model.parameters": {"depth": 1},
    "train.steps": 80,
    "train.batch": 16,
    "sample.count": 3000,
    "sample.save_every": 10,
}
SPHERE = {"space": "sphere", "dim": 2, "energy": f"{MODELS}:compute_energy"}


def compute_exact_log_z(beta, site_count):
    return np.log((iv(np.arange(-20, 21), beta) ** site_count).sum()) - beta * site_count


@pytest.fixture(scope="module", autouse=True)
def small_batches():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lattice_flows.sampling.proposal_generator._CPU_BATCH_WORK", 1 << 14)
        patch.setattr("lattice_flows.training.user_model.verification._MAX_BATCH_SIZE", 64)
        yield


@pytest.fixture(scope="module")
def finished_project(tmp_path_factory, quick_compiler, small_batches):
    project = shutil.copytree(ROOT / "configs/models", tmp_path_factory.mktemp("user") / "project")
    lattice_flows.run(project / "u1.toml", project / "run", OVERRIDES)
    return project


@pytest.fixture
def project(finished_project, tmp_path):
    """A moved copy of `finished_project`."""
    return shutil.copytree(finished_project, tmp_path / "moved")


def test_the_tutorial_is_short_and_shows_the_shipped_flow():
    source = (ROOT / "configs/models/u1_flow.py").read_text()
    assert len(source.splitlines()) < 60
    assert source in (ROOT / "docs/tutorials/your-own-flow.md").read_text()


def test_reading_gives_the_exact_log_z_and_executes_no_user_code(project):
    (project / "u1_flow.py").write_text("raise SystemExit")
    (result,) = lattice_flows.reweight([project / "run"], [2.1])
    for beta, log_z in ((2.0, lattice_flows.analyze(project / "run").log_z), (2.1, result.log_z)):
        assert abs(log_z.value - compute_exact_log_z(beta, 8)) < 4 * log_z.error < 0.15


def test_a_resumed_run_equals_an_uninterrupted_one(project):
    arguments = project / "u1.toml", project / "resumed", OVERRIDES
    with pytest.raises(Stopped):
        lattice_flows.run(*arguments, create_stopping_options(4))
    assert not (project / "resumed/model.h5").exists()
    lattice_flows.run(*arguments)
    np.testing.assert_equal(read_datasets(project / "resumed"), read_datasets(project / "run"))


def test_edited_code_is_detected(project):
    path = project / "u1_flow.py"
    path.write_text(path.read_text().replace("[3, 2, 1]", "[1, 2, 3]"))
    for use_model in (
        TrainedModel,
        lattice_flows.check,
        lattice_flows.sample,
        lambda run: lattice_flows.sample(run, project / "other"),
    ):
        with pytest.raises(InputError, match="has been edited"):
            use_model(project / "run")
    assert not (project / "other").exists()


def test_log_q_is_that_of_the_proposals_under_jit_grad_and_vmap(finished_project):
    model, datasets = (
        TrainedModel(finished_project / "run"),
        read_datasets(finished_project / "run"),
    )
    links = datasets["configurations/links"][:3]
    rows = datasets["chain/proposal"][datasets["configurations/step"][:3]]
    log_q, gradients = jax.jit(jax.vmap(jax.value_and_grad(model.log_q)))(links)
    np.testing.assert_allclose(log_q, datasets["proposals/log_q"][rows], atol=1e-10)
    step = 1e-6 * np.random.default_rng(0).normal(size=links.shape)
    differences = model.log_q(links + step) - model.log_q(links - step)
    np.testing.assert_allclose((gradients * step).sum(axis=(1, 2, 3)), differences / 2, rtol=1e-6)
    with jax.enable_x64(False):
        gradient = jax.jit(jax.grad(model.log_q))(links[0].astype(np.float32))
    np.testing.assert_allclose(gradient, gradients[0], atol=1e-4)


def test_likelihood_alone_fits_the_ensemble(finished_project, tmp_path):
    overrides = {
        "train.steps": 0,
        "train.data": str(finished_project / "run"),
        "train.data_steps": 80,
    }
    config = lattice_flows.load_config(finished_project / "u1.toml", OVERRIDES | overrides)
    assert lattice_flows.run(config, tmp_path / "run").ess > 0.25
    with pytest.raises(InputError, match=r"train\.data.*theory\.lattice"):
        lattice_flows.run(config, tmp_path / "other", {"theory.lattice": [4, 4]})


def test_a_users_flow_and_loss_sample_a_target(tmp_path):
    train = {
        "loss": f"{MODELS}:compute_reverse_loss",
        "steps": 60,
        "learning_rate": 0.05,
        "batch": 32,
    }
    config = {"target": SPHERE, "model": {"factory": f"{MODELS}:build_boost"}, "train": train}
    result = lattice_flows.run(config, tmp_path, {"sample.count": 2000})
    assert result.ess > 0.8
    assert abs(result.log_z.value - np.log(np.sinh(2) / 2)) < 4 * result.log_z.error


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        ({"train.loss": "backward"}, "train.loss"),
        ({"model.parameters": {"depth": 1}}, "model.factory"),
        ({"train.data_steps": 5}, "train.data"),
        ({"train.loss": "path", "sample.method": "integration"}, "train.loss"),
    ],
)
def test_inconsistent_keys_are_rejected(overrides, key):
    theory = {"group": "u1", "lattice": [4, 4], "beta": 1.0}
    with pytest.raises(InputError, match=key):
        plan_run(lattice_flows.load_config({"theory": theory}, overrides), None)


def test_a_factory_selects_the_flow_on_any_lattice():
    theory = {"group": "su3", "lattice": [3, 3, 5], "beta": 9.0}
    config = lattice_flows.load_config({"theory": theory, "model": {"factory": "mine:build"}})
    assert plan_run(config, None)[1].method == "flow"
