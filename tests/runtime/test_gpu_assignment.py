"""GPU layouts, with a mock of nvidia-smi."""

import os

import jax
import numpy as np
import pytest

from lattice_flows.runtime import devices
from lattice_flows.runtime.gpu_assignment import GpuView, assign_gpus, query_gpu_view
from lattice_flows.runtime.ranks import Ranks
from tests.cluster import build_launcher_command
from tests.helpers import read_datasets, run_command


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        (None, ("GPU-aa", "GPU-bb")),
        ("1, 0", ("GPU-bb", "GPU-aa")),
        ("GPU-b", ("GPU-bb",)),
        ("MIG-cc", ("MIG-cc",)),
        ("0,-1,1", ("GPU-aa",)),
        ("", ()),
    ],
)
def test_visible_devices_are_resolved_to_uuids(mock_nvidia_smi, monkeypatch, selection, expected):
    mock_nvidia_smi("GPU-aa GPU-bb")
    if selection is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", selection)
    assert query_gpu_view("host") == ("host", ("GPU-aa", "GPU-bb"), expected)


@pytest.mark.parametrize(
    ("layout", "sharing_rank_counts", "obstacle"),
    [
        ("x:ab:ab x:ab:ab y:cd:cd y:cd:cd", [1, 1, 1, 1], None),
        ("x:ab:a x:ab:b", [1, 1], None),
        ("x:a:a y:b:b", [1, 1], None),
        ("x:: x::", [1, 1], None),
        ("x:a:a x:b:b y:c:c", [1, 1, 1], "cgroups"),
        ("x:ab:ab x:ab:ab x:ab:ab y:c:c", [2, 1, 2, 1], "share"),
        ("x:ab:ab x:ab:b", [2, 2], "share"),
        ("x:a:a x:a:a x:b:b", [2, 2, 1], "share"),
    ],
)
def test_nccl_is_used_only_where_it_can_connect(layout, sharing_rank_counts, obstacle):
    """`layout` has host:accessible:visible for each rank, with one letter for each GPU."""
    fields = (entry.split(":") for entry in layout.split())
    views = [GpuView(host, *map(tuple, uuids)) for host, *uuids in fields]
    assignments = [assign_gpus(views, rank) for rank in range(len(views))]
    assert [assignment.sharing_rank_count for assignment in assignments] == sharing_rank_counts
    (actual,) = {assignment.nccl_obstacle for assignment in assignments}
    assert obstacle in actual if obstacle else actual is None


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, {"XLA_CLIENT_MEM_FRACTION": "0.375"}),
        ({"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.1"}, {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.1"}),
    ],
)
def test_ranks_on_one_gpu_divide_its_memory(monkeypatch, environment, expected):
    ranks, options, actual = Ranks(), {}, dict(environment)
    ranks.rank, ranks.size = 3, 4
    with monkeypatch.context() as patch:
        patch.setattr(
            ranks, "gather_values", lambda _: [GpuView("host", ("a", "b"), ("a", "b"))] * 4
        )
        patch.setattr(os, "environ", actual)
        patch.setattr(jax.config, "update", options.__setitem__)
        patch.delattr(jax.distributed, "initialize")
        devices._connect_ranks(ranks, "host", one_host=True)
    assert actual == expected
    assert options == {"jax_cuda_visible_devices": "1"}
    assert options.keys() <= jax.config.values.keys()


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="compares bits with a CPU run")
def test_job_without_nccl_equals_a_single_process(
    mock_nvidia_smi, config_file, finished_run, tmp_path
):
    mock_nvidia_smi("GPU-$PMI_RANK")
    environment = os.environ | {"JAX_PLATFORMS": "", "JAX_NUM_CPU_DEVICES": "1"}
    arguments = "run", config_file, "--out", tmp_path / "ranks"
    completed_process = run_command(*arguments, launcher=build_launcher_command(2), env=environment)
    assert completed_process.returncode == 0, completed_process.stderr
    assert "NCCL is not used, as cgroups" in completed_process.stderr
    np.testing.assert_equal(read_datasets(tmp_path / "ranks"), read_datasets(finished_run))
