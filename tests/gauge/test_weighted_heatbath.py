"""The heat bath with plaquette weights, against the action that is evaluated on whole fields."""

import numpy as np
import pytest

from gauge.actions import PlaquetteWeights, WilsonAction
from gauge.compiler import compile_function
from gauge.groups import SU3, U1
from gauge.heatbath.checkerboard import Checkerboard, build_weight_operand
from tests.helpers import sample_haar_elements

pytestmark = pytest.mark.usefixtures("quick_compiler")


@pytest.mark.parametrize(
    ("group", "lattice", "twists"),
    [
        (U1, (2, 4, 2, 6), (0.3, 0, 0.4, -0.15, 0.1, 0)),
        (SU3, (4, 6), (1 / 3,)),
    ],
    ids=["u1", "su3"],
)
def test_over_relaxation_conserves_the_weighted_energy(group, lattice, twists):
    weights = PlaquetteWeights(1.7, twists, is_open=group is U1)
    action = WilsonAction(group, lattice, 1.0, weights)
    links = tuple(sample_haar_elements(group, (*lattice, 3), mu) for mu in range(len(lattice)))

    def run_pass(links, plaquette_weights):
        checkerboard = Checkerboard.from_action(action, plaquette_weights)
        state = checkerboard.pack_links(links)
        new_state = checkerboard.apply_over_relaxation_pass(state)
        energies = [action.compute_energy(checkerboard.unpack_links(s)) for s in (state, new_state)]
        return energies, abs(new_state - state).mean()

    (before, after), change = compile_function(run_pass)(links, build_weight_operand(action))
    np.testing.assert_allclose(after, before, rtol=1e-12)
    assert change > 0.1
