"""The parts of error messages that name the command of a sampling method."""

import os

from lattice_flows.errors import InputError

DESCRIPTIONS_BY_SETTINGS_NAME = {
    "run.json": "a flow's run or an integration, which `lattice-flows run` resumes",
    "heatbath.json": (
        "heat-bath chains or HMC chains, and no model; `lattice-flows heatbath` or "
        "`lattice-flows hmc` resumes them"
    ),
    "import.json": "imported files; `lattice-flows import` resumes or extends them",
    "fit.json": (
        "a density that `lattice-flows fit` resumes, and no ensemble; `picture`, `report` and "
        "`TrainedModel` read it"
    ),
    "pressure.json": "a pressure, which `lattice-flows pressure` resumes",
}
"""For each type of run directory, its content and the command that resumes it."""


def get_sampling_command(method: str) -> str:
    """Return the subcommand and argument that sample another ensemble with `method`."""
    return f"{method} CONFIG" if method in ("heatbath", "hmc") else "sample RUN"


def format_resume_command(run: str | os.PathLike[str], is_heat_bath: bool) -> str:
    """Return the command line that starts a sampling job in the directory `run`."""
    return f"lattice-flows {'heatbath CONFIG --out' if is_heat_bath else 'sample'} {run}"


def create_no_samples_error(run: str | os.PathLike[str], is_heat_bath: bool) -> InputError:
    """Return the `InputError` for a `run` whose ensemble has no rows."""
    if os.path.exists(os.path.join(run, "pressure.json")):
        return InputError(
            f"{run} holds a pressure, which has no ensemble. `lattice-flows analyze` and "
            "`lattice-flows report` read it."
        )
    if os.path.exists(os.path.join(run, "fit.json")):
        return InputError(f"{run} holds {DESCRIPTIONS_BY_SETTINGS_NAME['fit.json']}.")
    command = "heatbath" if is_heat_bath else "sample"
    command = "import" if os.path.exists(os.path.join(run, "import.json")) else command
    alternative = " Use `hmc` if that started it." * is_heat_bath
    return InputError(
        f"{run} has no samples yet. Run `lattice-flows {command}` on it.{alternative}"
    )
