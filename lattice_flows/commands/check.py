"""The `check` command: compare a flow's result with independent Markov chains."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import h5py
import jax

from gauge.random_streams import StreamDomain
from lattice_flows.analysis.comparison import Check, compute_reverse_estimate
from lattice_flows.config import TheoryConfig
from lattice_flows.config.capabilities import KERNEL_CAPABILITIES
from lattice_flows.config.chains import prepare_chain_config
from lattice_flows.config.loading import Overrides, load_config
from lattice_flows.errors import InputError
from lattice_flows.methods.markov_chain import run_chains
from lattice_flows.models.model import Model
from lattice_flows.models.weighted_flow import adapt_model
from lattice_flows.postprocessing.check_references import (
    build_reference_from_files,
    build_reference_from_runs,
)
from lattice_flows.postprocessing.replicas import suggest_model_remedy
from lattice_flows.postprocessing.results import estimate_runs
from lattice_flows.runtime.devices import start_devices
from lattice_flows.runtime.options import Options
from lattice_flows.runtime.progress import log_message
from lattice_flows.runtime.ranks import get_world_ranks
from lattice_flows.storage.ensemble import Ensemble
from lattice_flows.storage.run_directory import PathArgument, RunDirectory, open_run_directory
from lattice_flows.targets import user_functions
from lattice_flows.targets.builders import compute_fingerprints
from lattice_flows.targets.plaquette_weights import build_plaquette_weights
from lattice_flows.training.model_checkpoint import ModelCheckpoint

_DEFAULT_OPTIONS = Options()
_OVERRIDABLE_KEYS = ("heatbath.", "hmc.", "sample.count", "sample.save_every", "seed")
# Fewer chains thermalise in less time.
_MAX_DEFAULT_CHAIN_COUNT = 32
# Each is (total link count, minimum configuration count, maximum configuration count).
_MEASUREMENT_BUDGET = 1 << 24, 512, 16_384
_STORAGE_BUDGET = 1 << 21, 128, 4096
# These keys name a check's directory, in this order. Any other enters only if it is set, so that
# a new key leaves the names of existing directories unchanged.
_HASHED_KEYS = (
    "seed",
    *(f"theory.{key}" for key in ("group", "lattice", "beta", "action", "rectangle")),
    *(f"sample.{key}" for key in ("method", "target_error", "save_every")),
    *(f"path.{key}" for key in ("from_beta", "nodes", "steps", "over_relaxations", "warm_up")),
    *(f"heatbath.{key}" for key in ("chains", "over_relaxations", "sweeps", "precision")),
    *(f"heatbath.{key}" for key in ("start", "thermalisation")),
    *(f"observables.{key}" for key in ("wilson_loops", "creutz_ratios", "polyakov_loop")),
    *(f"observables.{key}" for key in ("polyakov_distances", "topology", "functions")),
)


def check(
    run: PathArgument,
    against: PathArgument | Iterable[PathArgument] | None = None,
    overrides: Overrides | None = None,
    options: Options = _DEFAULT_OPTIONS,
) -> Check:
    """Compare the estimates of the flow in `run` with Markov chains', and return the verdict.

    `against` names chain runs or gauge files. Without it, heat-bath chains, or else HMC chains, run
    under `run/checks/`; `overrides` may set heatbath.*, hmc.*, sample.count, sample.save_every and
    seed.
    """
    run_directory = RunDirectory(run)
    config = _load_theory_config(run_directory)
    reference_paths = [against] if isinstance(against, str | os.PathLike) else list(against or ())
    for key in overrides or {}:
        if reference_paths or not key.startswith(_OVERRIDABLE_KEYS):
            raise InputError(
                f"{key} cannot be set here. `check` accepts only heatbath.*, hmc.*, sample.count, "
                "sample.save_every and seed, and only without --against."
            )
    heat_bath_config = None if reference_paths else _build_heat_bath_config(config, overrides or {})

    # Devices must be configured before any other call initialises JAX's backend.
    start_devices(get_world_ranks())
    with jax.enable_x64(True):
        model = _load_density_model(run_directory, config)
        user_functions.check_functions_unchanged(run_directory, compute_fingerprints(config))
    flow_result, ensemble = estimate_runs(run, includes_saved=False), Ensemble(run)
    if heat_bath_config:
        reference_paths = [_compute_check_directory(heat_bath_config, run_directory)]
        log_message(f"The chains are stored in {reference_paths[0]}.")
        run_chains(heat_bath_config, reference_paths[0], options, StreamDomain.CHECK)
    if _are_all_runs(reference_paths):
        reference = build_reference_from_runs(reference_paths, ensemble, model)
    else:
        reference = build_reference_from_files(reference_paths, config, model)
        reference_result = dataclasses.replace(reference.result, theory=flow_result.theory)
        reference = reference._replace(result=reference_result)
    assert flow_result.log_z
    reverse_estimate = compute_reverse_estimate(
        reference.log_weights,
        reference.chain_layout.estimate_mean,
        ensemble.proposals,
        flow_result.log_z.value,
    )
    return Check(flow_result, reference.result, reverse_estimate, suggest_model_remedy(ensemble))


def _load_theory_config(run_directory: RunDirectory) -> TheoryConfig:
    if not isinstance(config := run_directory.read_config(), TheoryConfig):
        raise InputError(
            f"{run_directory.path} samples a [target], which has no heat bath. The run "
            "already includes a search for missed modes: see `lattice-flows analyze`."
        )
    return config


def _load_density_model(run_directory: RunDirectory, config: TheoryConfig) -> Model:
    """Load the model that generated the run's proposals. It must implement `compute_log_q`."""
    checkpoint = (
        ModelCheckpoint.from_file(run_directory.model) if run_directory.model.exists() else None
    )
    matches_ensemble = (
        checkpoint
        and checkpoint.model_hash == Ensemble(run_directory.path).attributes["model_hash"]
    )
    model = checkpoint.restore_model(config) if checkpoint and matches_ensemble else None
    if model is None or not hasattr(model, "compute_log_q"):
        raise InputError(
            f"{run_directory.path} has no model that evaluates the density of its proposals. Pass "
            "a finished run of a flow, or compare observables with `lattice-flows heatbath`."
        )
    return adapt_model(model, build_plaquette_weights(config.theory))


def _build_heat_bath_config(config: TheoryConfig, overrides: Overrides) -> TheoryConfig:
    """Return the config of the reference chains, with counts scaled by 1 / link count."""
    if violation := KERNEL_CAPABILITIES["hmc"].find_violation(config.theory):
        raise InputError(
            f"`check` has no Markov chains for {violation} Compare runs with different seeds by "
            "`lattice-flows analyze`."
        )
    link_count = config.theory.link_count
    measurement_count, stored_count = (
        min(max(total_link_count // link_count, min_count), max_count)
        for total_link_count, min_count, max_count in (_MEASUREMENT_BUDGET, _STORAGE_BUDGET)
    )
    # An odd `save_every` stores configurations of every chain.
    defaults = {
        "sample.count": measurement_count,
        "sample.save_every": (measurement_count // stored_count - 1) | 1,
    }
    if config.heatbath.chains is None:
        defaults["heatbath.chains"] = min(
            config.heatbath.resolve_chain_count(config.theory), _MAX_DEFAULT_CHAIN_COUNT
        )
    heat_bath_config = prepare_chain_config(load_config(config, defaults | dict(overrides)))
    if not heat_bath_config.sample.save_every:
        raise InputError(
            "sample.save_every = 0 stores no links to compute weights of. Set it to 1 or more."
        )
    return heat_bath_config


def _compute_check_directory(config: TheoryConfig, run_directory: RunDirectory) -> Path:
    """Name the directory by a hash of `config` without sample.count, so that it can be extended."""
    values = config.flatten_values()
    theory = config.theory.model_dump(include={"group", "lattice", "beta"})
    defaults = load_config({"theory": theory}).flatten_values()
    hashed_values = [values.pop(key) for key in _HASHED_KEYS]
    hashed_values += [
        (key, value)
        for key, value in sorted(values.items())
        if value != defaults[key] and not key.startswith(("sample.count", "model.", "train."))
    ]
    digest = hashlib.sha256(json.dumps(hashed_values).encode()).hexdigest()
    return run_directory.path / "checks" / digest[:8]


def _are_all_runs(paths: Sequence[PathArgument]) -> bool:
    """Return True if all `paths` are runs or packed files, and False if none is; reject a mix."""

    def is_run(path: PathArgument) -> bool:
        return os.path.exists(open_run_directory(path).settings) or (
            os.access(path, os.R_OK) and h5py.is_hdf5(path)
        )

    if len(is_run_values := set(map(is_run, paths))) > 1:
        raise InputError(
            "--against has both runs and other paths. Pass only runs, or only gauge files."
        )
    return is_run_values.pop()
