"""The keys of `[path.from]`: the theory that they give, its method, and invalid input."""

import json

import pytest

from lattice_flows import InputError, load_config
from lattice_flows.config.planning import plan_run
from lattice_flows.config.start_theory import (
    find_start_beta,
    resolve_segments,
    resolve_start_theory,
)

THEORY = {"group": "su2", "lattice": [4, 4, 6, 8], "beta": 2.5}
TWIST = {"theory.twist": [[0, 1, 1]], "path.from.twist": []}
FERMIONS = {
    "theory.lattice": [4, 4],
    "theory.fermions": {"kind": "wilson", "flavours": 2, "kappa": 0.2},
}
TERMS = {"theory.terms": ["a.py:f"], "theory.parameters": {"g": 1.0, "h": 2.0}}


def plan_config(overrides):
    return plan_run(load_config({"theory": THEORY}, overrides), None)[0]


@pytest.mark.parametrize(
    ("overrides", "start_overrides", "method"),
    [
        (TWIST, {"theory.twist": []}, "controlled-integration"),
        (TWIST | {"heatbath.kernel": "hmc"}, {"theory.twist": []}, "integration"),
        (
            {"theory.lattice": [4, 6], "path.from.action": "iwasaki"},
            {"theory.action": "iwasaki"},
            "integration",
        ),
        (
            {"theory.lattice": [4, 4], "theory.action": "iwasaki", "path.from.rectangle": -0.1},
            {"theory.action": "wilson", "theory.rectangle": -0.1},
            "controlled-integration",
        ),
        (TERMS | {"path.from.parameters.h": 0}, {"theory.parameters.h": 0}, "integration"),
        (
            TERMS | {"path.from.terms": []},
            {"theory.terms": [], "theory.parameters": {}},
            "integration",
        ),
        (
            FERMIONS | {"path.from.fermions.kappa": 0.1},
            {"theory.fermions.kappa": 0.1},
            "integration",
        ),
        (
            FERMIONS | {"path.from.fermions": {"kind": "staggered", "mass": 1}},
            {"theory.fermions.kind": "staggered", "theory.fermions.mass": 1},
            "integration",
        ),
        (FERMIONS | {"path.from.fermions": False}, {"theory.fermions": None}, "integration"),
    ],
)
def test_start_is_the_theory_with_keys_replaced(overrides, start_overrides, method):
    config = plan_config(overrides)
    assert config.sample.method == method
    expected = load_config(config, start_overrides).theory
    assert resolve_start_theory(config) == expected
    assert resolve_start_theory(load_config(json.loads(config.model_dump_json()))) == expected


def test_terms_are_relative_to_the_config_and_compare_without_their_directory(tmp_path):
    path = tmp_path / "config.toml"
    path.write_text(
        '[theory]\ngroup = "u1"\nlattice = [4, 4]\nbeta = 1\n[path.from]\nterms = ["a.py:f"]'
    )
    config = load_config(path)
    assert resolve_start_theory(config).terms == (f"{tmp_path}/a.py:f",)
    assert config.flatten_values()["path.from"] == {"terms": ["a.py:f"]}


def test_change_of_beta_alone_or_from_zero_is_a_path_in_beta():
    assert find_start_beta(plan_config({"path.from.beta": 2})) == 2
    assert find_start_beta(plan_config(TWIST | {"path.from.beta": 0})) == 0
    assert find_start_beta(plan_config(TWIST | {"path.from.beta": 2})) is None


def test_only_a_large_twist_has_segments_by_default():
    assert resolve_segments(plan_config(TWIST)) == (8, 3)
    assert resolve_segments(plan_config(TWIST | {"theory.boundary": "open"})) == (6, 2)
    assert resolve_segments(plan_config(TWIST | {"theory.lattice": [4] * 4}))[0] == 1
    assert resolve_segments(plan_config(TWIST | {"theory.twist": [[0, 1, 1], [2, 3, 1]]}))[0] == 1


@pytest.mark.parametrize(
    ("overrides", "pattern"),
    [
        ({"path.from.lattice": [4, 4]}, "remove path.from.lattice"),
        ({"path.from.twists": []}, "Did you mean twist"),
        ({"path.from": 2.0}, "path.from = 2.0"),
        ({"path.from.beta": -1}, "path.from.*beta = -1"),
        ({"path.from.terms": "a.py:f"}, "path.from.*must be a list"),
        ({"path.from.beta": 1, "path.from_beta": 2}, "both from_beta"),
        ({"path.from.twist": [[0, 1, 2]]}, "no path"),
        ({"path.from.beta": 1, "theory.beta": 0}, "Swap"),
        (TWIST | {"sample.method": "flow"}, "does not support path.from"),
        (FERMIONS | {"path.from.fermions.flavours": 1}, "path.from.*odd number"),
        (TWIST | {"path.segments": 3}, "must divide 8"),
        ({"path.from.boundary": "open", "path.segments": 2}, "only the twist"),
    ],
)
def test_invalid_start_is_rejected(overrides, pattern):
    with pytest.raises(InputError, match=pattern):
        plan_config(overrides)
