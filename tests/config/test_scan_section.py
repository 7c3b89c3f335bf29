import re

import numpy as np
import pytest

from lattice_flows import InputError, load_config
from lattice_flows.config.scan import load_scan

THEORY = {"group": "u1", "lattice": [4, 4], "beta": 1.0}


def load_points(section, overrides=None, **keys):
    return load_scan({"theory": THEORY, "scan": section, **keys}, overrides).points


def list_seeds(*arguments, **keys):
    return [point.config.seed for point in load_points(*arguments, **keys)]


def test_product_and_zip_order_and_name_their_points():
    axes = {"theory.beta": [1, 2.5], "theory.lattice": [[4, 4], [8, 6]]}
    assert [point.name for point in load_points(axes)] == [
        "beta=1.0_lattice=4x4",
        "beta=1.0_lattice=8x6",
        "beta=2.5_lattice=4x4",
        "beta=2.5_lattice=8x6",
    ]
    _, last = load_points(axes | {"mode": "zip"})
    assert last.overrides == {"theory.beta": 2.5, "theory.lattice": [8, 6]}
    assert (last.config.theory.beta, last.config.theory.lattice) == (2.5, (8, 6))


def test_spellings_of_one_scan_give_the_same_points(tmp_path):
    expected = load_points({"theory.beta": [1.0, 1.5, 2.0]})
    (path := tmp_path / "scan.toml").write_text(
        '[theory]\ngroup = "U(1)"\nlattice = [4, 4]\n[scan]\ntheory.beta = [1, 1.5, 2]'
    )
    assert load_scan(path).points == expected
    assert load_points({"theory.beta": "1:2:3"}) == expected
    assert load_points({"theory.beta": np.linspace(1, 2, 3)}) == expected
    assert load_points({"theory.beta": [7]}, {'scan."theory.beta"': [1, 1.5, 2]}) == expected


def test_seeds_are_distinct_and_independent_of_other_points():
    seeds = list_seeds({"theory.beta": [1, 2]})
    assert list_seeds({"theory.beta": [3, 2, 1]})[:0:-1] == seeds
    assert list_seeds({"theory.beta": [1, 2]}, {"sample.count": 7}) == seeds
    assert list_seeds({"theory.beta": [1, 2], "theory.lattice": [[4, 4], [6, 6]]})[::2] == seeds
    assert not set(seeds) & set(list_seeds({"theory.beta": [1, 2]}, seed=5))
    axes = {"seed": [1, 2], "theory.beta": [1, 2], "sample.count": [10, 20]}
    assert len(set(list_seeds(axes))) == 8


@pytest.mark.parametrize(
    ("section", "overrides", "message"),
    [
        ({}, {}, "scans no key"),
        ({"theory.beta": []}, {}, "scan.theory.beta = []"),
        ({"theory.beta": 2.0}, {}, "scan.theory.beta = 2.0"),
        ({"theory.beta": [1, -1]}, {}, "Point 1 (theory.beta = -1)"),
        ({"theory.beta": [1, float("nan")]}, {}, "Point 1"),
        ({"theory.betas": [1]}, {}, "Did you mean theory.beta?"),
        ({"theory.beta": [1, 2, 1.0]}, {}, "repeats point 0"),
        ({"theory.beta": [1]}, {"theory.beta": 2}, "theory.beta is scanned"),
        ({"theory.beta": [1], "command": "check"}, {}, "scan.command = 'check'"),
        ({"theory.beta": [1], "seed": [1, 2], "mode": "zip"}, {}, "seed has 2"),
        ({"theory.beta": "0:1:1000000000"}, {}, "more than 10,000 points"),
        ({"theory.lattice": [[4, 4], [3, 3]], "command": "heatbath"}, {}, "Point 1"),
    ],
)
def test_invalid_scan_is_rejected(section, overrides, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_points(section, overrides)


def test_a_single_run_rejects_a_scan():
    with pytest.raises(InputError, match="lattice-flows scan"):
        load_config({"theory": THEORY, "scan": {"theory.beta": [1]}})
