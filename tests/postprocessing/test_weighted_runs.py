"""Analysis and reweighting of actions with a determinant's sign, and with a user's term."""

import numpy as np
import pytest

import lattice_flows as lf
from gauge.actions import WilsonAction
from gauge.exact import exact_values
from gauge.groups import U1
from lattice_flows.postprocessing.fermion_observables import compute_effective_mass
from tests.helpers import read_datasets

pytestmark = pytest.mark.usefixtures("quick_compiler")

# From dense determinants: value and error.
REFERENCE = {
    "log_z": (-10.71248, 0.0072),
    "plaquette": (0.53752, 0.0013),
    "condensate": (1.43491, 0.0027),
    "topological_charge_squared": (0.20407, 0.0027),
    "mean_sign": (0.9061, 0.002),
}
TERM_SOURCE = """
import jax.numpy as jnp

def extra(links, h, power):
    x, t = links
    deviations = 1 - jnp.cos(x + jnp.roll(t, -1, 0) - jnp.roll(x, -1, 1) - t)
    return h * deviations.sum() + jnp.sin(power) * (deviations**2).sum()
"""


def test_the_sign_enters_every_estimate(tmp_path):
    fermions = {"kind": "wilson", "kappa": 0.32, "flavours": 1}
    config = {
        "theory": {"group": "u1", "lattice": [4, 4], "beta": 1.0, "fermions": fermions},
        "train": {"steps": 0},
        "sample": {"count": 20_000, "save_every": 10},
        "observables": {"mesons": True},
    }
    (path := tmp_path / "mine.py").write_text(
        "def ratio(means):\n    return means['pion_correlator'][1] / means['plaquette']\n"
    )
    config["observables"]["derived"] = [f"{path}:ratio"]
    result = lf.run(config, tmp_path)
    (point,) = lf.reweight(tmp_path)
    assert result.trusted
    assert point.trusted
    for each in (result, point):
        for name in ("pion_correlator", "pion_effective_mass", "ratio"):
            assert np.isnan(each.observables[name].error).all()
    for options in ({}, {"beta": 1.0}):
        with pytest.raises(lf.InputError, match="ratio"):
            lf.to_pyerrors(tmp_path, "ratio", **options)
    for name, (value, error) in REFERENCE.items():
        estimate, obs = result.estimates[name], lf.to_pyerrors(tmp_path, name)
        assert abs(estimate.value - value) < 4 * np.hypot(estimate.error, error) < 0.08
        assert point.estimates[name].value == pytest.approx(estimate.value) == obs.value
        assert obs.dvalue == pytest.approx(estimate.error, rel=0.15)
        assert point.estimates[name].error == pytest.approx(estimate.error, rel=0.5)
        difference = lf.to_pyerrors(tmp_path, name, beta=1.0) - obs
        difference.gamma_method()
        assert difference.dvalue < 1e-9

    datasets = read_datasets(tmp_path)
    signs, plaquettes = datasets["proposals/sign"], datasets["proposals/plaquette"]
    weights = signs * np.exp(-datasets["proposals/action"] - datasets["proposals/log_q"])
    variance = np.average(
        (16 * (plaquettes - result.estimates["plaquette"].value)) ** 2, 0, weights
    )
    assert result.observables["specific_heat"].value == pytest.approx(variance / 16)
    is_trivial = datasets["proposals/topological_charge"] == 0
    (sector,) = (each for each in result.sectors if each.charge == 0)
    assert sector.log_z.value == pytest.approx(np.log(np.mean(weights * is_trivial)))
    rows = datasets["chain/proposal"][datasets["configurations/step"]]
    stored = lf.analyze(tmp_path, {"observables.wilson_loops": [[1, 1]]})
    assert stored.observables["wilson_loop_1x1"].value == pytest.approx(
        np.average(plaquettes[rows], weights=signs[rows])
    )


def test_the_effective_mass_of_a_cosh():
    correlator = np.cosh(0.7 * (np.arange(8) - 4))
    np.testing.assert_allclose(compute_effective_mass(correlator), [0.7] * 4)


def test_a_linear_parameter_is_reweighted_without_the_users_file(tmp_path):
    """At `power` = 0, the term adds h to β."""
    (path := tmp_path / "mine.py").write_text(TERM_SOURCE)
    theory = {"group": "u1", "lattice": [2, 3], "beta": 0.4, "terms": [f"{path}:extra"]}
    config = {
        "theory": theory | {"parameters": {"h": 0.3, "power": 0.0}},
        "train": {"steps": 0},
        "sample": {"count": 20_000, "save_every": 0, "method": "flow"},
    }
    lf.run(config, run := tmp_path / "run")
    lf.run(config, other := tmp_path / "other", {"theory.parameters.h": -0.2})
    path.unlink()
    points = lf.reweight(run, [0.3, 0.5], overrides={"theory.parameters.h": [0.0, 0.2]})
    pooled_points = lf.reweight([run, other], 0.6)
    assert [each.parameters["theory.parameters.h"] for each in pooled_points] == [-0.2, 0.3]
    for point in points + pooled_points:
        values = point.to_json()
        h = values["theory.parameters.h"]
        assert values["theory"]["parameters"]["h"] == h
        exact = exact_values(WilsonAction(U1, (2, 3), point.beta + h))
        assert point.trusted
        for name in ("log_z", "plaquette"):
            estimate = point.estimates[name]
            assert abs(estimate.value - exact[name]) < 4 * estimate.error < 0.1
    with pytest.raises(lf.InputError, match=r"theory\.parameters\.power"):
        lf.reweight(run, overrides={"theory.parameters.power": 0.1})
