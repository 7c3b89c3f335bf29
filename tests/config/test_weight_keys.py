"""The keys of plaquette weights: their spellings, their method, and what they rule out."""

import jax
import pytest

from lattice_flows import InputError, load_config
from lattice_flows.config.planning import plan_heat_bath, plan_run
from lattice_flows.targets.builders import build_action, build_target

THEORY = {"theory": {"group": "su3", "lattice": [4, 4, 4, 4], "beta": 1.0}}
PLANAR = {"theory.lattice": [4, 4]}
TWIST, OPEN = {"theory.twist": [[0, 1, 1]]}, {"theory.boundary": "open"}
FERMIONS = {"theory.fermions": {"kind": "wilson", "flavours": 2, "kappa": 0.1}}
ANISOTROPY = {"theory.anisotropy": 2.0}


def test_equivalent_spellings_give_one_config():
    first = load_config(THEORY, {"theory.twist": [[3, 2, -1.0], [0, 1, 2]], "theory.anisotropy": 2})
    assert first == load_config(THEORY, {"theory.twist": [[0, 1, 2], [2, 3, 1]]} | ANISOTROPY)
    assert first.theory.twist_fractions == {(0, 1): -1 / 3, (2, 3): 1 / 3}
    assert load_config(first) == first


def test_default_weights_change_neither_the_config_nor_the_action():
    keys = {"theory.twist": [], "theory.boundary": "periodic", "theory.anisotropy": 1}
    config = load_config(THEORY)
    assert load_config(THEORY, keys).model_dump_json() == config.model_dump_json()
    trivial_twist = load_config(THEORY, {"theory.twist": [[0, 1, 3]]})
    assert build_action(trivial_twist.theory) == build_action(config.theory)


def test_other_values_keep_the_structure_of_compiled_arguments():
    first, second = (
        build_target(load_config(THEORY, keys))
        for keys in (TWIST, {"theory.twist": [[1, 3, 2]], "theory.beta": 2.0} | ANISOTROPY)
    )
    assert jax.tree.structure(first) == jax.tree.structure(second)


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        ({"theory.twist": [0, 1, 1]}, "theory.twist"),
        ({"theory.twist": [[1, 1, 1]]}, "theory.twist"),
        ({"theory.twist": [[-1, 1, 1]]}, "theory.twist"),
        ({"theory.twist": [[0, 4, 1]]}, "theory.twist"),
        ({"theory.twist": [[0, 1, 0.5]]}, "theory.twist"),
        ({"theory.twist": [[0, 1, float("nan")]]}, "theory.twist"),
        ({"theory.twist": [[0, 1, 1], [1, 0, 1]]}, "theory.twist"),
        ({"theory.boundary": "dirichlet"}, "theory.boundary"),
        ({"theory.anisotropy": 0}, "theory.anisotropy"),
        ({"theory.beta": 600} | ANISOTROPY, "theory.anisotropy"),
        ({"theory.action": "symanzik"} | TWIST, "theory.action"),
        (FERMIONS | PLANAR | OPEN, "theory.boundary"),
        ({"observables.polyakov_loop": True} | OPEN, "observables.polyakov_loop"),
        ({"observables.flow_times": [1.0]} | OPEN, "observables.flow_times"),
        ({"observables.scales": True} | ANISOTROPY, "observables.scales"),
        ({"observables.potential": True} | TWIST, "observables.potential"),
        ({"sample.method": "annealing"} | TWIST, "theory.twist"),
        ({"sample.method": "flow"} | ANISOTROPY, "theory.anisotropy"),
        ({"model.sweeps": 2} | PLANAR | TWIST, "theory.twist"),
        ({"sample.method": "flow", "theory.terms": ["a.py:f"]} | PLANAR | OPEN, "theory.terms"),
    ],
)
def test_unsupported_settings_are_rejected_by_name(overrides, key):
    with pytest.raises(InputError, match=key):
        plan_run(load_config(THEORY, overrides), None)


@pytest.mark.parametrize("weights", [TWIST, OPEN, ANISOTROPY])
@pytest.mark.parametrize(
    ("overrides", "method"),
    [
        (PLANAR, "flow"),
        ({}, "controlled-integration"),
        ({"theory.beta": 0}, "flow"),
        (PLANAR | {"theory.terms": ["a.py:f"]}, "integration"),
    ],
)
def test_default_method_supports_the_weights(weights, overrides, method):
    assert plan_run(load_config(THEORY, weights | overrides), None)[1].method == method
    plan_heat_bath(load_config(THEORY, weights | overrides), None, "hmc")
