"""A user's model is refused unless its log q is the density of its samples."""

import math
from pathlib import Path

import numpy as np
import pytest

import lattice_flows
from gauge.groups import U1
from lattice_flows import InputError, load_config
from lattice_flows.models.blocks import LinkFlow
from lattice_flows.training.user_model import loading, verification
from lattice_flows.training.user_model.geometry import LinkGeometry
from tests.training.user_models import AxialHaar, IndependentLinks, LinkwiseLayer

pytestmark = pytest.mark.usefixtures("quick_compiler")

MODELS = Path(__file__).with_name("user_models.py")
THEORY = {"group": "u1", "lattice": [2, 4], "beta": 1.0}


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(verification, "_MAX_BATCH_SIZE", 256)


def create_config(factory_name, section, **parameters):
    model = {"factory": f"{MODELS}:{factory_name}", "parameters": parameters}
    return load_config({"target" if "space" in section else "theory": section, "model": model})


def verify_model(config):
    factory = loading.load_factory(config)
    factory.verify_model(factory.lattice)


def create_target(space, dim):
    return {"space": space, "dim": dim, "energy": f"{MODELS}:compute_energy"}


def test_a_flipped_sign_is_refused_at_the_identity_before_anything_is_written(tmp_path):
    config = create_config("build_independent_links", THEORY, sign=-1.0)
    with pytest.raises(InputError, match="autodiff Jacobian"):
        lattice_flows.run(config, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("faults", "cause"),
    [
        ({"offset": 1e-3}, r"autodiff Jacobian.*by 0\.001 "),
        ({"offset": math.log(2)}, "Bennett"),
        ({"inverse_sign": -1.0}, "round trip"),
        ({"turn_count": 0.5}, "Bennett"),
        ({"turn_count": 2.0}, "Bennett"),
        ({"batch_coupling": 1e-3}, "rest of its batch"),
        ({"second_branch": 0}, "16 degrees of freedom.*only 8"),
    ],
)
def test_each_fault_fails_its_test(faults, cause):
    verifier = verification.ModelVerifier(LinkGeometry(U1, (2, 4)))
    model = IndependentLinks({"strength": 0.1}, **faults)
    with pytest.raises(verification.VerificationError, match=cause):
        verifier.check_round_trip(model) or verifier.check_density(model, is_trained=False)


@pytest.mark.parametrize(
    ("lattice", "expected"),
    [((30, 32), (30, 32)), ((64, 50), (8, 10)), ((33, 48), (9, 24)), ((8, 8, 8, 6), (4, 4, 4, 6))],
)
def test_a_large_lattice_is_reduced_to_extents_with_the_same_divisors(lattice, expected):
    factory = loading.load_factory(create_config("build_independent_links", THEORY))
    assert factory.reduce_lattice(lattice) == expected


def test_a_fault_of_the_trained_weights_leaves_no_model(tmp_path):
    config = create_config("build_independent_links", THEORY, max_radius=0.5)
    train = {"loss": f"{MODELS}:compute_strength_loss", "steps": 40, "learning_rate": 0.1}
    with pytest.raises(InputError, match=r"trained weights.*autodiff Jacobian"):
        lattice_flows.train(config, tmp_path, {"train": train})
    assert not (tmp_path / "model.h5").exists()


@pytest.mark.parametrize(
    ("dtype", "cause"),
    [("complex128", "away from the group"), ("complex64", "returned.*complex64")],
)
def test_matrices_outside_the_group_or_in_single_precision_are_refused(dtype, cause):
    with pytest.raises(InputError, match=cause):
        verify_model(create_config("build_scaled_haar", THEORY | {"group": "su2"}, dtype=dtype))


def test_layers_on_a_gauge_fixed_base_must_be_equivariant():
    verifier = verification.ModelVerifier(LinkGeometry(U1, (2, 4)))
    flows = (LinkFlow(AxialHaar(), [LinkwiseLayer(np.array(each))]) for each in (0.0, 0.1))
    verifier.check_density(next(flows), is_trained=False)
    with pytest.raises(verification.VerificationError, match="autodiff Jacobian"):
        verifier.check_density(next(flows), is_trained=False)


def test_a_mixture_is_tested_statistically():
    circle = create_target("torus", 1)
    verify_model(create_config("build_circle_mixture", circle))
    with pytest.raises(InputError, match="Bennett"):
        verify_model(create_config("build_circle_mixture", circle, sampled_fraction=0.55))


def test_a_sphere_flow_with_the_jacobian_of_another_dimension_is_refused():
    with pytest.raises(InputError, match="autodiff Jacobian"):
        verify_model(create_config("build_boost", create_target("sphere", 2), exponent=3))
