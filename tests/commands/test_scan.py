import csv
import json
import shutil

import numpy as np
import pytest
from scipy.special import ive

import lattice_flows as lf
from lattice_flows.storage.lease import ConflictError
from lattice_flows.storage.locking import lock_run_directory
from lattice_flows.training.model_checkpoint import ModelCheckpoint
from tests.helpers import (
    SMALL,
    create_stopping_options,
    read_datasets,
    read_file_contents,
    run_command,
)

pytestmark = pytest.mark.usefixtures("quick_compiler", "small_proposal_batches")

CHAINS = {
    "theory": {"group": "u1", "lattice": [4, 4]},
    "heatbath": {"chains": 8},
    "sample": {"count": 2000},
    "scan": {"theory.beta": [0.5, 0.6], "command": "heatbath"},
}
FLOWS = SMALL | {
    "train": {"steps": 20},
    "sample": {"count": 1000},
    "scan": {"theory.beta": [1.4, 1.5]},
}


@pytest.fixture(scope="module")
def finished_scan(tmp_path_factory, quick_compiler):
    path = tmp_path_factory.mktemp("finished") / "scan"
    return path, lf.run_scan(CHAINS, path)


@pytest.fixture
def scan(finished_scan, tmp_path):
    """A moved copy of `finished_scan` that the test may modify."""
    return shutil.copytree(finished_scan[0], tmp_path / "scan")


@pytest.fixture
def empty_report(monkeypatch):
    monkeypatch.setattr("lattice_flows.postprocessing.scan_report._MAX_FIGURE_COUNT", 0)


def read_rows(scan):
    return json.loads((scan / "results.json").read_text())


def test_tables_and_report_hold_the_results(finished_scan):
    path, results = finished_scan
    assert read_rows(path) == [result.to_json() for result in results]
    with (path / "results.csv").open() as file:
        lines = list(csv.DictReader(file))
    for beta, result, line in zip((0.5, 0.6), results, lines, strict=True):
        # The finite-volume correction is below 1e-7.
        mean = result.observables["plaquette"]
        assert abs(mean.value - ive(1, beta) / ive(0, beta)) < 4 * mean.error < 0.02
        assert result.overrides == {"theory.beta": beta}
        assert result.trusted
        assert lf.analyze(result.run_directory).observables["plaquette"] == mean
        assert (float(line["theory.beta"]), float(line["plaquette"])) == (beta, mean.value)
        assert float(line["plaquette_error"]) == mean.error
        assert json.loads(line["theory"]) == result.theory
        assert json.loads(line["seeds"]) == result.seeds
    assert 'alt="Curve of plaquette"' in (path / "report.html").read_text()


def test_array_tasks_and_added_points_reproduce_the_scan(finished_scan, tmp_path, empty_report):
    (last,) = lf.run_scan(CHAINS, tmp_path, index=1)
    assert [each["run_directory"] for each in lf.get_status(tmp_path)] == [last.run_directory]
    assert len(read_rows(tmp_path)) == 1
    assert not (tmp_path / "report.html").exists()
    lf.run_scan(CHAINS, tmp_path, index=0)
    assert len(read_rows(tmp_path)) == 2
    assert (tmp_path / "report.html").exists()

    axes = {"scan.theory.beta": [0.4, 0.5, 0.6], "scan.theory.lattice": [[4, 4]]}
    _, *results = lf.run_scan(CHAINS, tmp_path, axes)
    assert len(lf.get_status(tmp_path)) == len(read_rows(tmp_path)) == 3
    for actual, expected in zip(results, finished_scan[1], strict=True):
        np.testing.assert_equal(*(read_datasets(each.run_directory) for each in (actual, expected)))


def test_warm_start_is_independent_of_order_stops_and_moves(tmp_path, empty_report):
    expected = lf.run_scan(FLOWS, tmp_path / "whole")
    with pytest.raises(lf.Stopped):
        lf.run_scan(FLOWS, tmp_path / "tasks", options=create_stopping_options(5), index=1)
    lf.run_scan(FLOWS, tmp_path / "tasks", index=1)
    moved = (tmp_path / "tasks").rename(tmp_path / "moved")
    for results in zip(lf.run_scan(FLOWS, moved), expected, strict=True):
        np.testing.assert_equal(*(read_datasets(each.run_directory) for each in results))
    assert ModelCheckpoint.from_file(moved / "beta=1.4" / "model.h5").architecture["warm_start"]

    # A model of a lower beta is no start for the plaquette flow.
    added = lf.run_scan(FLOWS, moved, {"scan.theory.beta": [1.4, 1.5, 1.6]}, index=2)
    assert "warm_start" not in lf.Ensemble(added[0].run_directory).attributes["model"]


def test_failed_point_leaves_the_others_and_is_retried(scan, tmp_path, empty_report):
    (block,) = (scan / "beta=0.5" / "blocks").glob("*.h5")
    backup = block.rename(tmp_path / block.name)
    failed, extended = lf.run_scan(CHAINS, scan, {"sample.count": 2400})
    assert block.name in failed.error
    assert not (failed.trusted)
    assert not (failed.is_complete)
    assert (extended.error, extended.samples) == (None, 2400)
    assert ["error" in row for row in read_rows(scan)] == [True, False]
    assert "FAILED" in (scan / "report.html").read_text()
    backup.rename(block)
    assert all(each.trusted for each in lf.run_scan(CHAINS, scan, {"sample.count": 2400}))


def test_locked_point_is_refused_by_a_task_and_awaited_by_a_scan(scan, empty_report):
    overrides = {"sample.count": 2400}
    with lock_run_directory(scan / "beta=0.5"):
        assert [each["is_running"] for each in lf.get_status(scan)] == [True, False]
        with pytest.raises(ConflictError):
            lf.run_scan(CHAINS, scan, overrides, index=0)

        def stop_after_other_point():
            return "the test" if lf.get_status(scan)[1]["samples"] == 2400 else None

        with pytest.raises(lf.Stopped):
            lf.run_scan(CHAINS, scan, overrides, lf.Options(stop_after_other_point))
    assert [each["samples"] for each in lf.get_status(scan)] == [2000, 2400]


@pytest.mark.parametrize(
    ("overrides", "index", "message"),
    [
        ({"scan.theory.beta": [0.4, 0.5], "heatbath.sweeps": 2}, None, "heatbath.sweeps is 1"),
        ({"scan.command": "hmc"}, None, "scan.command = 'heatbath'"),
        ({"scan.theory.beta": [0.4], "observables.functions": ["absent.py:f"]}, None, "absent.py"),
        ({"scan.theory.beta": [0.4], "heatbath.start": "absent.npy"}, None, "heatbath.start"),
        ({}, 2, "from 0 to 1"),
        ({}, -1, "from 0 to 1"),
    ],
)
def test_invalid_input_changes_nothing(scan, overrides, index, message):
    contents = read_file_contents(scan)
    with pytest.raises(lf.InputError, match=message):
        lf.run_scan(CHAINS, scan, overrides, index=index)
    assert read_file_contents(scan) == contents


def test_scans_runs_and_other_files_do_not_share_a_directory(scan, tmp_path):
    with pytest.raises(lf.InputError, match="holds a scan"):
        lf.run(SMALL, scan)
    with pytest.raises(lf.InputError, match="heat-bath chains"):
        lf.run_scan(CHAINS, scan / "beta=0.5")
    (tmp_path / "results.csv").touch()
    with pytest.raises(lf.InputError, match="is not a scan"):
        lf.run_scan(CHAINS, tmp_path)


def test_scan_directory_is_an_argument(scan, empty_report):
    (result,) = lf.reweight(scan, 0.55)
    assert result.seeds == [row["seeds"][0] for row in read_rows(scan)]
    shutil.rmtree(scan / "beta=0.5")
    assert "1 of 2 points are complete" in lf.report(scan).read_text()


def test_sample_extends_chains_as_their_command_does(scan, tmp_path):
    extended = lf.sample(scan / "beta=0.5", overrides={"sample.count": 2400})
    overrides = {"theory.beta": 0.5, "seed": extended.config.seed, "sample.count": 2400}
    lf.heatbath({key: CHAINS[key] for key in ("theory", "heatbath")}, tmp_path / "run", overrides)
    np.testing.assert_equal(read_datasets(scan / "beta=0.5"), read_datasets(tmp_path / "run"))
    other = lf.sample(tmp_path / "run", tmp_path / "other", {"theory.beta": 0.7})
    assert other.method == "heatbath"
    assert other.config.seed != extended.config.seed
    with pytest.raises(lf.InputError, match=r"theory.beta is 0.5 there"):
        lf.sample(tmp_path / "run", overrides={"theory.beta": 0.7})


def test_status_follows_the_stopping_criterion(scan, tmp_path):
    config, run = {key: FLOWS[key] for key in ("theory", "train")}, tmp_path / "flow"

    def is_complete():
        return lf.get_status(run)[0]["is_complete"]

    lf.train(config, run)
    assert not is_complete()
    lf.sample(run, overrides={"sample.target_error": 0.1})
    assert is_complete()
    with pytest.raises(lf.Stopped):
        lf.sample(run, None, {"sample.target_error": 1e-3}, create_stopping_options(0))
    assert not is_complete()

    (scan / "beta=0.5" / "heatbath.json").write_text("{")
    (scan / "beta=0.6" / "ensemble.h5").unlink()
    (scan / "loop").symlink_to(tmp_path)
    flow, corrupt, unindexed = lf.get_status([tmp_path, scan])
    assert (flow["samples"], flow["method"], flow["theory"]["lattice"]) == (1000, "flow", [3, 5])
    assert "heatbath.json" in corrupt["error"]
    assert not corrupt["is_complete"]
    assert (unindexed["samples"], unindexed["is_complete"]) == (2000, True)


def test_status_imports_no_jax(scan, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    process = run_command("status", scan, "--json")
    assert [each["is_complete"] for each in json.loads(process.stdout)] == [True, True]
    assert "h5py" in process.stderr
    assert " jax" not in process.stderr


def test_command_exits_1_after_a_failed_point(scan, tmp_path):
    (config := tmp_path / "scan.toml").write_text(
        '[theory]\ngroup = "u1"\nlattice = [4, 4]\n[heatbath]\nchains = 8\n'
        '[scan]\ncommand = "heatbath"\ntheory.beta = [0.5, 0.6, 0.7]'
    )
    (scan / "beta=0.5" / "heatbath.json").write_text("{")
    process = run_command("scan", config, "--out", scan, "--index=0", "--json")
    (row,) = json.loads(process.stdout)
    assert (process.returncode, row["overrides"]) == (1, {"theory.beta": 0.5})
    assert row["error"] in process.stderr
