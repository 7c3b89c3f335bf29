"""Imports dominate a command's start-up time."""

import os
import subprocess
import sys

import pytest

from lattice_flows import load_config
from tests.helpers import run_command

NUMERICAL_LIBRARIES = {"jax", "flax", "optax", "h5py", "scipy", "numpy", "matplotlib"}


@pytest.mark.parametrize(
    ("command_line", "exit_code"),
    [
        ("--help", 0),
        ("run small.toml --out run --set theory.beta=-1", 2),
        ("run small.toml --out run --set path.from_beta=1.5", 2),
        ("train small.toml --out run --set train.stepz=1", 2),
        ("heatbath small.toml --out run", 2),
        ("run small.toml --out new --set theory.group=su2 --set observables.topology=true", 2),
        ("run small.toml --out existing --set seed=4", 2),
        ("sample existing --out new --set model.bins=5", 2),
    ],
)
def test_help_and_config_errors_need_no_numerical_library(config_file, command_line, exit_code):
    (existing_run := config_file.parent / "existing").mkdir()
    (existing_run / "run.json").write_text(
        load_config(config_file, {"sample.method": "flow"}).model_dump_json()
    )
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    completed_process = run_command(*command_line.split(), cwd=config_file.parent, env=environment)
    imported = {entry.split("|")[-1].strip() for entry in completed_process.stderr.splitlines()}
    assert completed_process.returncode == exit_code
    assert "typer" in imported
    assert not imported & NUMERICAL_LIBRARIES


def test_running_a_job_imports_no_plotting_or_fitting_library():
    """SciPy imports a subpackage when it is first used as an attribute."""
    source = "import sys, lattice_flows.postprocessing.text_tables, lattice_flows.commands.runs"
    modules = subprocess.check_output([sys.executable, "-c", f"{source}; print(*sys.modules)"])
    slow_modules = {"matplotlib", "pandas", "pymbar", "pyerrors"}
    slow_modules |= {f"scipy.{name}" for name in ("integrate", "interpolate", "optimize", "stats")}
    assert not slow_modules & set(modules.decode().split())
