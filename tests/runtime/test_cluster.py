import contextlib
import json
import math
import os
import signal
import subprocess
import sys
import time

import jax
import numpy as np
import psutil
import pytest

import lattice_flows
from lattice_flows import InputError
from lattice_flows.cli.stop_request import StopRequest, parse_wall_time
from lattice_flows.runtime.gpu_assignment import GpuView, assign_gpus
from tests.cluster import RunningJob, assert_is_a_prefix, build_launcher_command, wait_for_exit
from tests.helpers import ROOT, read_datasets, run_command, set_optimisation

UNBOUNDED_RUN_OPTIONS = ("--set=sample.count=100000000", "--set=sample.save_every=0")
FOUR_DEVICES = {"JAX_NUM_CPU_DEVICES": "4"}

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu", reason="ranks cannot share one GPU; set JAX_PLATFORMS=cpu"
)


def get_listening_addresses(process):
    sockets = process.net_connections("tcp")
    return {socket.laddr for socket in sockets if socket.status == psutil.CONN_LISTEN}


@set_optimisation(False)
def test_raw_gradients_are_independent_of_ranks_and_devices(tmp_path, mock_nvidia_smi):
    """Ranks that see GPUs use JAX's collectives, and others use MPI."""
    gradients = []
    for rank_count, device_count, uuids in ((1, 1, ""), (2, 1, "GPU-a GPU-b"), (2, 2, "")):
        mock_nvidia_smi(uuids)
        path = tmp_path / f"{rank_count}-{device_count}.npy"
        command_line = [
            *build_launcher_command(rank_count),
            sys.executable,
            "-m",
            "tests.raw_gradient",
            path,
        ]
        subprocess.run(
            command_line,
            env=os.environ | {"JAX_NUM_CPU_DEVICES": str(device_count), "JAX_PLATFORMS": ""},
            cwd=ROOT,
            check=True,
            timeout=200,
        )
        gradients.append(np.load(path))
    assert np.abs(gradients[0]).max() > 0.01
    np.testing.assert_allclose(gradients[1:], [gradients[0]] * 2, rtol=0, atol=1e-14)


@pytest.mark.parametrize(
    ("rank_count", "environment"), [(2, {}), (1, FOUR_DEVICES)], ids=["2 ranks", "4 devices"]
)
def test_resumed_chain_is_independent_of_ranks_and_devices(run, tmp_path, rank_count, environment):
    lattice_flows.sample(run, tmp_path / "uninterrupted", {"sample.count": 300_000})
    completed_process = run_command(
        "sample",
        run,
        "--set=sample.count=300000",
        "--json",
        launcher=build_launcher_command(rank_count),
        env=os.environ | environment,
    )
    assert json.loads(completed_process.stdout)["samples"] == 300_000, completed_process.stderr
    assert completed_process.stderr.count(f"rank {rank_count - 1} on") == 1
    np.testing.assert_equal(read_datasets(run), read_datasets(tmp_path / "uninterrupted"))


def test_killed_run_resumes_like_the_uninterrupted_run(config_file, tmp_path):
    """`benchmarks.kills` does this 200 times, on one rank and on two."""
    rank_count = 2
    arguments = (
        "run",
        config_file,
        "--set=sample.count=1000000",
        "--set=train.steps=1500",
        "--set=sample.save_every=1000",
        "--save-seconds=0.1",
        "--out",
    )
    completed_process = run_command(
        *arguments,
        tmp_path / "uninterrupted",
        "--json",
        launcher=build_launcher_command(rank_count),
    )
    assert json.loads(completed_process.stdout)["samples"] == 1_000_000
    expected_datasets, run = read_datasets(tmp_path / "uninterrupted"), tmp_path / "killed"
    for stage, delay in (("\ntrain ", 0.15), ("\nsample ", 0.5)):
        with RunningJob(rank_count, *arguments, run, log=tmp_path / "log") as job:
            job.wait_for_output(stage)
            time.sleep(delay)
        assert_is_a_prefix(run, expected_datasets)
    completed_process = run_command(
        *arguments, run, "--json", launcher=build_launcher_command(rank_count)
    )
    assert json.loads(completed_process.stdout)["trusted"]
    np.testing.assert_equal(read_datasets(run), expected_datasets)


@pytest.mark.parametrize(
    ("rank_count", "stop_signal"),
    [(1, signal.SIGUSR1), (1, signal.SIGINT), (2, signal.SIGTERM)],
)
def test_a_signal_to_any_rank_saves_and_exits_75(run, tmp_path, rank_count, stop_signal):
    with RunningJob(
        rank_count,
        "sample",
        run,
        "--out",
        tmp_path / "out",
        *UNBOUNDED_RUN_OPTIONS,
        log=tmp_path / "log",
    ) as job:
        job.wait_for_output("\nsample ")
        job.list_rank_processes()[-1].send_signal(stop_signal)
        assert job.process.wait(60) == 75
    assert f"Stopped by {stop_signal.name}" in job.log
    assert lattice_flows.analyze(tmp_path / "out").trusted


def test_the_wall_time_stops_a_job(run, tmp_path):
    completed_process = run_command(
        "sample", run, "--out", tmp_path / "out", *UNBOUNDED_RUN_OPTIONS, "--wall-time=0:08"
    )
    assert completed_process.returncode == 75
    assert "wall time" in completed_process.stderr


@pytest.mark.parametrize("fault", ["kill", "error"])
def test_a_fault_on_one_rank_terminates_all_ranks(run, tmp_path, fault, mock_nvidia_smi):
    # Only ranks that see GPUs start JAX's coordinator.
    mock_nvidia_smi("GPU-a GPU-b")
    output_directory = tmp_path / "out"
    with RunningJob(
        2,
        "sample",
        run,
        "--out",
        output_directory,
        *UNBOUNDED_RUN_OPTIONS,
        "--save-seconds=0",
        log=tmp_path / "log",
        environment={"JAX_PLATFORMS": ""},
    ) as job:
        job.wait_for_output("\nsample ")
        processes = job.list_rank_processes()
        # The ranks inherit mpiexec's own socket.
        hosts = {
            address.ip
            for address in get_listening_addresses(processes[0])
            - get_listening_addresses(job.process)
        }
        assert "::ffff:127.0.0.1" in hosts or "127.0.0.1" in hosts
        assert hosts.isdisjoint({"0.0.0.0", "::"})
        if fault == "kill":
            processes[1].kill()
        else:
            # Rank 0 alone renames a file to this path, which fails for a directory.
            while not (index_path := output_directory / "ensemble.h5").is_dir():
                index_path.unlink(missing_ok=True)
                with contextlib.suppress(FileExistsError):
                    index_path.mkdir()
        assert job.process.wait(60) not in (0, 75)
        wait_for_exit(processes)
    assert ("Killed" if fault == "kill" else "Rank 0 on") in job.log


@pytest.mark.parametrize(
    ("environment", "options", "message"),
    [
        ({"MPI4PY_LIBMPI": "/absent/libmpi.so"}, (), "finds no MPI library"),
        ({}, (), "but MPI sees 1"),
        (
            {"SLURM_STEP_NUM_TASKS": "1", "JAX_PLATFORMS": "cpu"},
            ("--device=gpu",),
            "JAX finds none",
        ),
        (
            {"SLURM_STEP_NUM_TASKS": "1", "JAX_PLATFORMS": "cpu", "SLURM_GPUS_ON_NODE": "1"},
            (),
            "JAX finds none",
        ),
    ],
)
def test_a_job_without_its_mpi_or_gpu_is_rejected(
    config_file, tmp_path, environment, options, message
):
    environment = os.environ | {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2"} | environment
    completed_process = run_command(
        "run", config_file, "--out", tmp_path / "run", *options, env=environment
    )
    assert completed_process.returncode == 2
    assert message in completed_process.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("visible_gpus", "expected_indices"),
    [
        ({4: "abcd", 5: "abcd", 6: "abcd", 7: "abcd"}, [[0], [1], [2], [3]]),
        ({0: "a", 1: "b"}, [[0], [0]]),
        ({3: "abcd"}, [[0, 1, 2, 3]]),
        ({0: "ab", 1: "cd"}, [[0, 1], [0, 1]]),
        ({0: "abcd", 1: "abcd"}, [[0, 2], [1, 3]]),
        ({0: "", 1: ""}, [None, None]),
    ],
    ids=["all visible", "one each", "one task", "two each", "two tasks", "none"],
)
def test_every_gpu_is_assigned_once(visible_gpus, expected_indices):
    views = [GpuView("other host")] * min(visible_gpus)
    views += [GpuView("host", tuple("abcd"), tuple(gpus)) for gpus in visible_gpus.values()]
    assert [assign_gpus(views, rank).device_indices for rank in visible_gpus] == expected_indices


def test_wall_times_are_parsed_as_by_sbatch():
    expected_seconds = {
        "30": 1800,
        "2:30": 150,
        "1:00:05": 3605,
        "1-2": 93600,
        "1-0:30": 88200,
        "2-0:0:1": 172801,
        "2-": 172800,
        "90:90": 5490,
        "0-36": 129600,
    }
    unlimited = ("0", "0:0", "00:00:00", "0-0", "0-", "-1", "-5", "UNLIMITED", "Infinite")
    expected_seconds |= dict.fromkeys(unlimited, math.inf)
    assert {text: parse_wall_time(text) for text in expected_seconds} == expected_seconds
    for text in ("2h", "-", "1:", ":1", "1-:30", "1:2-3", "1-2-", "1-2:3-", "1:2:3:4", "inf"):
        with pytest.raises(InputError, match="wall-time"):
            parse_wall_time(text)


@pytest.mark.parametrize("wall_time", ["0", "UNLIMITED"])
def test_unlimited_wall_time_keeps_the_slurm_deadline(monkeypatch, wall_time):
    now, unlimited_stop = time.time(), StopRequest(wall_time)
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(now) + 3600))
    slurm_stop = StopRequest(wall_time)
    monkeypatch.setattr(time, "time", lambda: now + 3600)
    assert (unlimited_stop(), slurm_stop()) == (None, "the wall time")


def test_slurm_end_time_is_a_deadline(monkeypatch):
    now = time.time()
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(now) + 3600))
    stop = StopRequest()
    for elapsed_seconds, reason in ((3500, None), (3560, "the wall time")):
        monkeypatch.setattr(
            time, "time", lambda elapsed_seconds=elapsed_seconds: now + elapsed_seconds
        )
        assert stop() == reason


@pytest.mark.parametrize("rank_count", [1, 2])
def test_a_signal_is_handled_while_the_interpreter_is_blocked(rank_count):
    program = """
import ctypes, os, signal
from lattice_flows.cli import stop_request
stop_request._GRACE_SECONDS = 1
stop_request.StopRequest().install_signal_handlers()
os.kill(os.getpid(), signal.SIGTERM)
while True:
    ctypes.CDLL(None).pause()
"""
    command_line = [*build_launcher_command(rank_count), sys.executable, "-c", program]
    completed_process = subprocess.run(
        command_line, capture_output=True, text=True, timeout=60, check=False
    )
    assert completed_process.returncode == 75
    assert completed_process.stderr.count("Stopped by SIGTERM") == 1
