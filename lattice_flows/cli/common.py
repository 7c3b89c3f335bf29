"""The arguments, options and output that commands share."""

import functools
import inspect
import json
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

import lattice_flows
from lattice_flows.cli.stop_request import StopRequest
from lattice_flows.config.loading import parse_overrides
from lattice_flows.config.scan import format_overrides
from lattice_flows.runtime.launcher import is_root_rank
from lattice_flows.runtime.options import SAVE_SECONDS, Options
from lattice_flows.runtime.progress import log_message

UNTRUSTED_EXIT_CODE = 3

ConfigArgument = Annotated[Path, typer.Argument(metavar="CONFIG", help="A TOML file; see `init`.")]
RunArgument = Annotated[
    Path, typer.Argument(metavar="RUN", help="A run directory created by --out.")
]
RunsArgument = Annotated[
    list[Path], typer.Argument(metavar="RUN...", help="Runs or packed files, with distinct seeds.")
]
OutOption = Annotated[Path, typer.Option(metavar="RUN", help="The run directory.")]


class Device(StrEnum):
    """The values of --device."""

    AUTO = "auto"
    CPU = "cpu"
    GPU = "gpu"


@dataclass(frozen=True)
class SharedOptions:
    """The options of every command that runs a job. Other commands have only --json."""

    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Override section.key; may be repeated."),
    ] = None
    as_json: Annotated[
        bool, typer.Option("--json", help="Print one JSON value and nothing else.")
    ] = False
    wall_time: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            help="Time limit, as for sbatch: save and exit 75 before it; 0 is no limit.",
        ),
    ] = None
    device: Annotated[Device, typer.Option(help="auto requires a GPU if Slurm allocated one.")] = (
        Device.AUTO
    )
    save_seconds: Annotated[float, typer.Option(min=0, help="Seconds between checkpoints.")] = (
        SAVE_SECONDS
    )

    @property
    def overrides(self) -> dict[str, Any]:
        """The values of --set, by dotted key."""
        return parse_overrides(self.assignments or ())

    def prepare_process(self) -> Options:
        """Install signal handlers, redirect stdout, configure JAX, and return the job's `Options`.

        Call it before importing JAX, which reads these environment variables on import.
        """
        stop_request = StopRequest(self.wall_time)
        stop_request.install_signal_handlers()
        # Compiled libraries (Gloo, for one) log to descriptor 1, which is reserved for the result.
        sys.stdout = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
        configure_jax(self.device)
        has_slurm_gpu = os.environ.get("SLURM_GPUS_ON_NODE", "0") != "0"
        need_gpu = self.device is Device.GPU or (self.device is Device.AUTO and has_slurm_gpu)
        return Options(stop_request, need_gpu, self.save_seconds, tune_malloc=True)


def configure_jax(device: Device) -> None:
    """Select the compilation cache, and with `Device.CPU` the platform, before JAX is imported."""
    cache_root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(cache_root, "lattice-flows")))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
    # Python tracebacks in the compiler's input serve only profilers, and slow down lowering.
    os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
    if device is Device.CPU:
        os.environ["JAX_PLATFORMS"] = "cpu"

    from lattice_flows.runtime.compilation_cache import install_atomic_cache

    install_atomic_cache()


class CommandOutput(NamedTuple):
    """What a command prints: `json_value` with --json, and otherwise `text`."""

    json_value: Any
    text: str
    warnings: Sequence[str] = ()
    """Why the result is untrusted. If there are any, they are logged."""
    exit_code: int = UNTRUSTED_EXIT_CODE
    """The exit code if there are `warnings`."""


def add_shared_options(command: Callable[..., CommandOutput]) -> Callable[..., None]:
    """Give `command` the option --json, and print the output that it returns, on rank 0.

    If it has a parameter `shared_options`, Typer sees all fields of `SharedOptions` instead.
    """
    parameters = dict(inspect.signature(command).parameters)
    runs_job = parameters.pop("shared_options", None) is not None
    shared_parameters = dict(inspect.signature(SharedOptions).parameters)
    if not runs_job:
        shared_parameters = {"as_json": shared_parameters["as_json"]}

    @functools.wraps(command)
    def run_command(**arguments: Any) -> None:
        options = SharedOptions(**{name: arguments.pop(name) for name in shared_parameters})
        json_value, text, warnings, exit_code = (
            command(**arguments, shared_options=options) if runs_job else command(**arguments)
        )
        if is_root_rank():
            print(json.dumps(json_value, allow_nan=False) if options.as_json else text, flush=True)
        if warnings:
            log_message(" ".join(warnings))
            raise typer.Exit(exit_code)

    signature = inspect.Signature([*parameters.values(), *shared_parameters.values()])
    run_command.__signature__ = signature  # type: ignore[attr-defined]
    return run_command


def format_result(result: "lattice_flows.Result") -> CommandOutput:
    """Return the JSON object, the table and the warnings of `result`."""
    from lattice_flows.postprocessing.text_tables import format_result_table

    return CommandOutput(result.to_json(), format_result_table(result), collect_warnings(result))


def format_ensemble(ensemble: "lattice_flows.Ensemble") -> CommandOutput:
    """Return the path, row counts, theory and seed of `ensemble`."""
    from lattice_flows.storage.status import describe_config

    description = describe_config(ensemble.config)
    sample_count, stored_count = len(ensemble.chain), len(ensemble.steps)
    return CommandOutput(
        {
            "ensemble": str(ensemble.path),
            "samples": sample_count,
            "configurations": stored_count,
            "seconds": ensemble.seconds,
            **description,
        },
        f"{sample_count} {'measurements' if ensemble.chain_count else 'proposals'} and "
        f"{stored_count} stored configurations: {ensemble.path}\n"
        f"{format_distribution(description)}, seeds = {description['seeds']}",
    )


def format_distribution(description: dict[str, Any]) -> str:
    """Return the assignments in `description["theory"]` or `["target"]`, without empty values."""
    keys = description.get("theory") or description.get("target") or {}
    return format_overrides({key: value for key, value in keys.items() if value not in ([], {})})


def collect_warnings(*results: "lattice_flows.Result") -> list[str]:
    """Return a summary of the untrusted `results` and the first one's doubts; empty if none."""
    if not (untrusted_results := [result for result in results if not result.trusted]):
        return []
    abscissae = untrusted_results[0].abscissae if len(results) > 1 else {}
    location = ", ".join(f"{key} = {value:g}" for key, value in abscissae.items())
    summary = (
        f"{len(untrusted_results)} of {len(results)} estimates cannot be trusted. At {location}:"
        if len(results) > 1
        else "The estimate cannot be trusted."
    )
    return [summary, *untrusted_results[0].doubts]
