import json

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from typer.testing import CliRunner

import lattice_flows
from gauge.actions import WilsonAction
from gauge.exact import exact_values
from gauge.groups import U1
from gauge.observables import topological_charge
from lattice_flows import InputError, Options, load_config
from lattice_flows.analysis.diagnostics import DiagnosticCode
from lattice_flows.cli import app
from lattice_flows.cli.common import SharedOptions
from lattice_flows.postprocessing.text_tables import format_check_table
from lattice_flows.storage.run_directory import RunDirectory
from lattice_flows.training.model_checkpoint import ModelCheckpoint
from tests.helpers import read_file_contents

LATTICE_8X8_OVERRIDES = {"theory.lattice": [8, 8], "sample.count": 8000, "sample.save_every": 0}
SHORT_CHAIN_OVERRIDES = {"heatbath.chains": 16, "sample.count": 6000}
EXACT_LOG_Z = exact_values(WilsonAction(U1, (8, 8), 1.5))["log_z"]


class MissingSectorFlow(nnx.Module):
    """Wraps `flow` and conjugates its samples of charge Q <= -3, so those sectors are missing."""

    def __init__(self, flow):
        self.group, self.flow = flow.group, flow

    def sample_links(self, streams, lattice):
        links, _ = self.flow.sample_links(streams, lattice)
        sign = jnp.where(topological_charge(U1, links) <= -3, -1, 1)
        links = tuple(sign * link for link in links)
        return links, self.compute_log_q(links)

    def compute_log_q(self, links):
        stacked_log_q = self.flow.compute_log_q(
            tuple(jnp.concatenate([link, -link], -1) for link in links)
        )
        direct_log_q, conjugate_log_q = stacked_log_q.reshape(2, -1)
        charge = topological_charge(U1, links)
        return jnp.select(
            [charge <= -3, charge >= 3],
            [direct_log_q - 50, jnp.logaddexp(direct_log_q, conjugate_log_q)],
            direct_log_q,
        )


@pytest.fixture(scope="module")
def accurate_run(finished_run, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("checked") / "run"
    lattice_flows.sample(finished_run, run_directory, LATTICE_8X8_OVERRIDES)
    return run_directory


@pytest.fixture(scope="module")
def reference_chains(accurate_run):
    lattice_flows.check(accurate_run, overrides=SHORT_CHAIN_OVERRIDES)
    (run_directory,) = accurate_run.glob("checks/*")
    return run_directory


def test_accurate_model_agrees_and_reference_chains_are_reused(accurate_run, reference_chains):
    initial_contents = read_file_contents(reference_chains / "blocks")
    comparison = lattice_flows.check(accurate_run, overrides=SHORT_CHAIN_OVERRIDES)
    assert read_file_contents(reference_chains / "blocks") == initial_contents
    assert (comparison.verdict, comparison.doubts) == ("agrees", [])
    log_z = comparison.reverse.log_z
    assert abs(log_z.value - EXACT_LOG_Z) < 3 * log_z.error < 0.005
    assert comparison.reverse.ess == pytest.approx(comparison.flow.ess, abs=0.002)
    assert {"log_z", "plaquette", "topological_charge_squared"} < set(comparison.pulls)
    assert np.abs(list(comparison.pulls.values())).max() < 3
    assert format_check_table(comparison).endswith("Verdict: agrees")


def test_missing_sector_is_detected(finished_run, reference_chains, tmp_path, monkeypatch):
    restore_model = ModelCheckpoint.restore_model
    monkeypatch.setattr(
        ModelCheckpoint,
        "restore_model",
        lambda *arguments: MissingSectorFlow(restore_model(*arguments)),
    )
    lattice_flows.sample(finished_run, tmp_path, LATTICE_8X8_OVERRIDES)
    flow_result = lattice_flows.analyze(tmp_path)
    assert flow_result.trusted
    assert flow_result.ess > 0.97
    assert flow_result.log_z.value < EXACT_LOG_Z - 10 * flow_result.log_z.error

    monkeypatch.setattr(SharedOptions, "prepare_process", lambda _: Options())
    command_line = ["check", str(tmp_path), "--against", str(reference_chains), "--json"]
    invocation = CliRunner().invoke(app, command_line)
    output = json.loads(invocation.stdout)
    assert (invocation.exit_code, output["verdict"]) == (3, "disagrees")
    assert (output["theory"]["lattice"], output["is_complete"]) == ([8, 8], True)
    assert output["seeds"] == flow_result.seeds
    assert output["heatbath"]["method"] == "heatbath"
    assert output["diagnostic_codes"] == ["large_pull", "low_target_ess", "model_rejected"]
    assert output["target_ess"] < 1e-6
    assert output["pulls"]["log_z"] < -4
    assert (
        abs(output["reverse_log_z"]["value"] - EXACT_LOG_Z) < 3 * output["reverse_log_z"]["error"]
    )


def test_unthermalised_heat_bath_is_inconclusive(accurate_run, reference_chains):
    unthermalised_overrides = {
        "heatbath.thermalisation": 0,
        "heatbath.start": "cold",
        "sample.count": 48,
    }
    comparison = lattice_flows.check(
        accurate_run, overrides=SHORT_CHAIN_OVERRIDES | unthermalised_overrides
    )
    assert (comparison.verdict, comparison.trusted) == ("inconclusive", False)
    assert comparison.diagnostics[0].code is DiagnosticCode.UNTRUSTED_REFERENCE


def test_unsupported_inputs_are_rejected(accurate_run, reference_chains, finished_run, tmp_path):
    target = {"target": {"space": "torus", "dim": 2, "energy": "model.py:energy"}}
    with RunDirectory(tmp_path).acquire_lock(load_config(target)):
        initial_contents = read_file_contents(accurate_run)
    for arguments, message in (
        ((tmp_path,), "has no heat bath"),
        ((reference_chains,), "no model"),
        ((finished_run, reference_chains), "differs from the run in theory.lattice"),
        ((accurate_run, accurate_run), "is not a heat bath"),
        ((accurate_run, tmp_path / "run.json"), "neither a NERSC nor an ILDG"),
        ((accurate_run, None, {"theory.beta": 2}), "cannot be set here"),
    ):
        with pytest.raises(InputError, match=message):
            lattice_flows.check(*arguments)
    assert read_file_contents(accurate_run) == initial_contents
