"""Estimates that depend on a property of the action check that every term declares it."""

import numpy as np
import pytest

from gauge.actions import LoopTerm, Symmetry, UnsupportedActionError, WilsonAction
from gauge.groups import U1
from lattice_flows import Result, load_config
from lattice_flows.analysis.multiple_chains import ChainLayout
from lattice_flows.analysis.result import Estimate
from lattice_flows.analysis.sector_diagnosis import diagnose_sectors
from lattice_flows.postprocessing.derived_observables import DerivedObservables
from tests.gauge.terms import add_polyakov_term
from tests.helpers import SMALL

WILSON = WilsonAction(U1, (3, 5), 1.5)


def test_log_z_is_absolute_only_if_the_action_vanishes_at_zero_beta():
    result, difference = Result(samples=1, observables={}, diagnostics=[]), Estimate(-15, 0.3)
    absolute = result.attach_log_z_difference(0, difference, WILSON)
    assert (absolute.log_z, absolute.free_energy_density) == (difference, Estimate(1, 0.02))
    relative = result.attach_log_z_difference(0, difference, add_polyakov_term(WILSON))
    assert (relative.log_z, relative.log_z_difference) == (None, difference)
    assert relative.details == {"reference_beta": 0}


def test_susceptibility_subtracts_the_mean_charge_without_charge_reversal(monkeypatch):
    monkeypatch.setattr(LoopTerm, "symmetries", frozenset({Symmetry.CENTRE}))
    quantities = DerivedObservables(load_config(SMALL)).build_quantities(1.5)
    assert quantities["topological_susceptibility"].input_names == (
        "topological_charge_squared",
        "topological_charge",
    )


@pytest.mark.parametrize("symmetry", Symmetry)
def test_sector_diagnosis_needs_each_symmetry(symmetry, monkeypatch):
    monkeypatch.setattr(LoopTerm, "symmetries", frozenset(Symmetry) - {symmetry})
    layout = ChainLayout(np.full(2, 4), np.zeros(2, bool))
    with pytest.raises(UnsupportedActionError, match=symmetry.value):
        diagnose_sectors(WILSON, {"plaquette": np.zeros(8)}, layout, ())
