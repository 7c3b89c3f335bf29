"""The keys of fermions and of users' terms, and the capability table."""

import re
import tomllib

import pytest

from lattice_flows import InputError, load_config, template
from lattice_flows.commands.method_table import SAMPLING_METHODS
from lattice_flows.config.capabilities import (
    KERNEL_CAPABILITIES,
    METHOD_CAPABILITIES,
    MODEL_CAPABILITIES,
    select_kernel,
)
from lattice_flows.config.loading import parse_overrides
from lattice_flows.config.method_selection import select_model
from lattice_flows.config.planning import plan_resampling, plan_run
from lattice_flows.sampling.chains.kernels import TRANSITION_KERNELS
from lattice_flows.storage.run_directory import RunDirectory
from lattice_flows.training.model_builders import MODEL_BUILDERS

PURE_GAUGE = {"theory": {"group": "u1", "lattice": [8, 8], "beta": 2.0}}
WILSON = "theory.fermions={kind = 'wilson', flavours = 2, kappa = 0.25}"
STAGGERED = "theory.fermions={kind = 'staggered', flavours = 2, mass = 0.1}"
TERM = "theory.terms=['mine.py:extra']"


def load_with_assignments(*assignments):
    return load_config(PURE_GAUGE, parse_overrides(assignments))


@pytest.mark.parametrize(
    ("assignments", "message"),
    [
        (["theory.fermions.kappa=0.2"], "fermions.kind is missing, and theory.fermions.kappa"),
        (["theory.fermions={}"], "theory.fermions.kind is missing"),
        (["theory.fermions=wilson"], r"must be a section, \[theory.fermions\]"),
        (["theory.fermions={kind = 'wilson', flavours = 2}"], "needs theory.fermions.kappa"),
        (["theory.kappa=0.2"], r"Did you mean theory.fermions.kappa\?"),
        (["fermions.kappa=0.2"], r"Did you mean theory.fermions\?"),
        (["theory.parameter.h=1"], r"Did you mean theory.parameters\?"),
        ([WILSON, "theory.fermions.flavors=2"], r"Did you mean theory.fermions.flavours\?"),
        ([WILSON, "theory.fermions.kind=overlap"], "theory.fermions.kind = 'overlap'"),
        ([WILSON, "theory.fermions.mass=0.1"], "theory.fermions.mass = 0.1 does not apply"),
        ([WILSON, "theory.fermions.kappa=0.5"], "theory.fermions.kappa = 0.5"),
        ([WILSON, "theory.fermions.flavours=0"], "theory.fermions.flavours = 0"),
        ([WILSON, "theory.lattice=[4,4,4]"], "only in two dimensions"),
        ([STAGGERED, "theory.fermions.flavours=3"], "flavours = 3 must be even"),
        ([STAGGERED, "theory.fermions.mass=-1"], "theory.fermions.mass = -1"),
        ([STAGGERED, "theory.lattice=[4,5]"], "must have even extents"),
        (["theory.parameters.h=1"], "theory.parameters.h is unused"),
        ([TERM, "theory.parameters.h=nan"], "theory.parameters.h = nan"),
        ([TERM, "theory.parameters.beta=1"], "has the name of theory.beta"),
        ([TERM, WILSON, "theory.parameters.kappa=1"], "has the name of theory.fermions.kappa"),
        (["theory.terms=['a.py:extra', 'b.py:extra']"], "names must differ"),
    ],
)
def test_invalid_theory_error_names_its_key(assignments, message):
    with pytest.raises(InputError, match=message):
        load_with_assignments(*assignments)


def test_nested_overrides_apply_to_a_stored_config():
    stored = load_config(load_with_assignments(WILSON, TERM).model_dump(mode="json"))
    assignments = ["theory.fermions.kind=staggered", "theory.fermions.mass=0.1"]
    actual = load_config(stored, parse_overrides([*assignments, "theory.parameters.h=1"]))
    assert actual == load_with_assignments(STAGGERED, TERM, "theory.parameters={h = 1.0}")


@pytest.mark.parametrize("assignment", ["theory.fermions.kappa=0.2", "theory.parameters.h=2"])
def test_a_nested_key_distinguishes_runs(assignment):
    source, _ = plan_run(load_with_assignments(WILSON, TERM, "theory.parameters.h=1"), None)
    config, _ = plan_resampling(source, parse_overrides([assignment]))
    differences = RunDirectory("run").list_differences(source, config, compare_save_every=True)
    assert [text.split(".")[0].split()[0] for text in differences] == ["seed", "theory"]


def test_new_keys_leave_a_pure_gauge_theory_unchanged():
    theory = load_with_assignments("theory.terms=[]", "theory.parameters={}").theory
    assert list(theory.model_dump()) == ["group", "lattice", "beta", "action", "rectangle"]


def test_template_examples_are_valid_when_uncommented():
    pattern = r"^# (?=\[theory|(terms|parameters|kind|flavours|kappa) =)"
    theory_sections = template().partition("\n[model]")[0]
    theory = load_config(tomllib.loads(re.sub(pattern, "", theory_sections, flags=re.M))).theory
    assert (theory.fermions.parameter, theory.parameters) == (0.25, {"h": 0.5})


@pytest.mark.parametrize(
    ("assignments", "method", "model", "kernel"),
    [
        ([], "flow", "plaquette-flow", "heatbath"),
        (["theory.lattice=[5,5]"], "flow", "plaquette-flow", "hmc"),
        (["theory.action=symanzik"], "flow", "coupling-flow", "heatbath"),
        (["theory.action=symanzik", "theory.lattice=[6,6]"], "integration", None, "hmc"),
        (["theory.lattice=[4,4,4]"], "controlled-integration", None, "heatbath"),
        (["theory.lattice=[5,5,5]"], "integration", None, "hmc"),
        ([WILSON, "theory.lattice=[128,128]"], "flow", "fermion-flow", "hmc"),
        ([TERM], "flow", "coupling-flow", "hmc"),
        ([TERM, "theory.lattice=[5,5]"], "flow", "plaquette-flow", "hmc"),
        ([WILSON, "theory.group=su2"], "flow", "coupling-flow", "hmc"),
        ([WILSON, "path.from_beta=1"], "integration", None, "hmc"),
        ([TERM, "theory.lattice=[4,4,4]", "theory.beta=0"], "integration", None, "hmc"),
    ],
)
def test_auto_selects_supported_algorithms(assignments, method, model, kernel):
    config, selection = plan_run(load_with_assignments(*assignments), None)
    assert (selection.method, select_kernel(config.theory)) == (method, kernel)
    assert model in (None, select_model(config))


@pytest.mark.parametrize(
    ("assignments", "message"),
    [
        ([WILSON, "theory.lattice=[130,130]"], "exact determinant.*`lattice-flows hmc`"),
        ([WILSON, "theory.lattice=[44,4]", "theory.group=su3"], "`lattice-flows hmc`"),
        ([WILSON, "sample.method=annealing"], "annealing does not support fermions"),
        ([TERM, "sample.method=annealing"], "annealing does not support user-defined terms"),
        ([TERM, "sample.method=controlled-integration"], 'sample.method = "integration"'),
        ([WILSON, "theory.fermions.flavours=1", "sample.method=integration"], "flavours = 1"),
    ],
)
def test_an_unsupported_method_is_rejected(assignments, message):
    with pytest.raises(InputError, match=message):
        plan_run(load_with_assignments(*assignments), None)


def test_the_capability_table_lists_every_constructor():
    assert METHOD_CAPABILITIES.keys() == SAMPLING_METHODS.keys()
    assert MODEL_CAPABILITIES.keys() == MODEL_BUILDERS.keys()
    assert KERNEL_CAPABILITIES.keys() == TRANSITION_KERNELS.keys()
