"""β is an argument of the compiled functions, so a job at a second β reuses them."""

import contextlib

import jax
import pytest

import lattice_flows
from gauge.actions import WilsonAction
from gauge.groups import GROUPS, U1
from gauge.heatbath import HeatBath
from lattice_flows.manifolds.kinds import FlowConfig
from lattice_flows.models.class_flow import ClassFlow
from tests.compatibility.write_fixtures import RUNS

pytestmark = pytest.mark.usefixtures(
    "quick_compiler", "small_proposal_batches", "short_annealing_pilot"
)

SAMPLE = {"count": 256, "save_every": 50}
CHAINS = {"chains": 4, "thermalisation": 8}
MODEL = {"closure": 2, "layers": 1, "width": 4}
BETAS = 1.5, 1.51
"""Annealing's numbers of stages and nodes, which are array shapes, are equal for these."""
CONFIGS = {
    "flow": {"model": MODEL, "train": {"steps": 4}, "sample": SAMPLE},
    "heatbath": {"heatbath": CHAINS, "sample": SAMPLE},
    "integration": {
        "heatbath": CHAINS,
        "sample": SAMPLE | {"method": "integration"},
        "path": {"nodes": 6},
    },
    # Other modules compile these two as well.
    "annealing": RUNS["annealing"][0],
    "annealing without layers": RUNS["annealing-difference"][0],
    # The layers' strength and the weights of the twists both depend on β.
    "coupling flow": {
        "theory": {"lattice": [4, 4], "rectangle": 0.12},
        "model": {"sweeps": 1, "coupling_width": 0, "base": "haar"},
        "train": {"steps": 4},
        "sample": SAMPLE | {"method": "flow"},
    },
}


def build_config(name, beta):
    theory = {"group": "u1", "lattice": [4, 2]} | CONFIGS[name].get("theory", {})
    return CONFIGS[name] | {"theory": theory | {"beta": beta}}


@contextlib.contextmanager
def record_compilations():
    """Yield a list that receives the name of each function that is compiled."""
    names = []

    def record_event(event, seconds, fun_name=None, **_):
        if event == "/jax/core/compile/backend_compile_duration":
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)


def test_compilation_is_recorded():
    with record_compilations() as names:
        jax.jit(lambda value: 2 * value)(1.0)
    assert len(names) == 1


@pytest.mark.parametrize("name", CONFIGS)
def test_run_at_a_second_beta_compiles_nothing(name, tmp_path):
    run_job = lattice_flows.heatbath if name == "heatbath" else lattice_flows.run
    for beta in BETAS:
        with record_compilations() as names:
            run_job(build_config(name, beta), tmp_path / str(beta))
    assert names == []


def test_flow_with_another_closure_size_compiles_nothing(tmp_path):
    closure_sizes = set()
    for beta in (0.5, 3.0):
        config = build_config("flow", beta) | {"model": {"layers": 1, "width": 4}}
        with record_compilations() as names:
            lattice_flows.run(config, tmp_path / str(beta))
        closure_sizes.add(lattice_flows.TrainedModel(tmp_path / str(beta)).flow.closure_size)
    assert names == []
    assert len(closure_sizes) == 2


def test_check_at_a_second_beta_compiles_nothing(tmp_path):
    overrides = {f"heatbath.{key}": value for key, value in CHAINS.items()}
    overrides |= {f"sample.{key}": value for key, value in SAMPLE.items()}
    for beta in BETAS:
        lattice_flows.run(build_config("flow", beta), tmp_path / str(beta))
        with record_compilations() as names:
            lattice_flows.check(tmp_path / str(beta), overrides=overrides)
    assert names == []


def test_table_fit_at_a_second_beta_compiles_nothing():
    """Two coordinates and a fitted map use the programs that a U(1) spline flow does not."""
    flow_config = FlowConfig("ncp", layer_count=1, width=4, bin_count=4, component_count=1)
    for beta in BETAS:
        with record_compilations() as names:
            ClassFlow(GROUPS["su3-diag"], flow_config).fit_boltzmann_factor(beta)
    assert names == []


def test_second_heat_bath_compiles_nothing():
    links = (U1.build_identity((2, 2, 1)),) * 2
    for beta in (1.0, 2.0):
        with record_compilations() as names:
            heat_bath = HeatBath(WilsonAction(U1, (2, 2), beta), 0)
            heat_bath.links(heat_bath.sweep(heat_bath.state(links), 1, 0))
    assert names == []
