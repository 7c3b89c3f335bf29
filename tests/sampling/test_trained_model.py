"""`TrainedModel` rejects arrays that are not points of its space."""

import numpy as np
import pytest

from lattice_flows import InputError, TrainedModel, load_config
from lattice_flows.targets.builders import build_target
from lattice_flows.training.model_builders import create_model_builder
from lattice_flows.training.model_checkpoint import ModelCheckpoint


def create_untrained_model(config):
    """Return a `TrainedModel` of `config` whose compiled density returns its argument."""
    model = TrainedModel.__new__(TrainedModel)
    model.config = load_config(config)
    builder = create_model_builder(model.config, build_target(model.config))
    architecture, model._model = builder.initialise_model()
    model._checkpoint, model._factory = ModelCheckpoint(architecture, {}, np.empty(0), {}), None
    model._compiled_log_q = lambda _, rows: rows
    return model


def test_u1_links_must_be_a_batch_of_finite_angles(finished_run):
    model = TrainedModel(finished_run)
    angles = np.zeros((3, 2, 4, 4))
    for rows, message in [
        (np.exp(1j * angles), r"np\.angle\(rows\)"),
        (angles + np.inf, "must be finite"),
        (angles[0], r"shape \[row, 2, L0, L1\], got \(2, 4, 4\).*rows\[None\]"),
        (angles.astype(str), "real numbers"),
    ]:
        with pytest.raises(InputError, match=message):
            model.log_q(rows)
    assert model.log_q(angles[:0]).shape == (0,)
    with pytest.raises(InputError, match="count must be an integer"):
        model.draw(-1, seed=0)


@pytest.mark.parametrize("colours", [2, 3])
def test_matrices_must_be_in_the_group(colours):
    theory = {"group": f"su{colours}", "lattice": [2, 2], "beta": 1.0}
    model = create_untrained_model({"theory": theory})
    links = np.tile(np.eye(colours, dtype=np.complex64), (3, 2, 2, 4, 1, 1))
    assert model.log_q(links).dtype == np.complex128
    for factor, message in [(1.01, r"rows\[2\]"), (np.exp(0.1j), r"rows\[2\]"), (np.nan, "finite")]:
        invalid = links.copy()
        invalid[2, 1, 0, 3] *= factor
        with pytest.raises(InputError, match=message):
            model.log_q(invalid)


def test_points_must_be_on_the_sphere(tmp_path):
    (tmp_path / "energy.py").write_text("def compute_energy(point):\n    return point[0]\n")
    target = {"space": "sphere", "dim": 2, "energy": f"{tmp_path}/energy.py:compute_energy"}
    model = create_untrained_model({"target": target})
    np.testing.assert_array_equal(model.log_q([[0, 0, 1]]), [[0, 0, 1]])
    with pytest.raises(InputError, match="point 1 has norm 2"):
        model.log_q([[0, 0, 1], [0, 2, 0]])
    with pytest.raises(InputError, match=r"shape \[row, 3\], got \(3,\)"):
        model.log_q([0, 0, 1])
