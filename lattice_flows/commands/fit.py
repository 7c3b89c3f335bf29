"""`fit_density`: the tables are validated before the run directory changes."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Sequence
from functools import partial
from typing import cast

import jax.numpy as jnp
import numpy as np

from lattice_flows.analysis.fit_result import FitResult
from lattice_flows.analysis.result import Estimate
from lattice_flows.config.fit import FitConfig, validate_fit_keys
from lattice_flows.config.loading import Overrides, load_config
from lattice_flows.errors import InputError
from lattice_flows.job import Job, abort_ranks_on_failure, start_runtime
from lattice_flows.manifolds.spaces import SPACES, Space
from lattice_flows.runtime.options import Options
from lattice_flows.runtime.progress import log_message
from lattice_flows.runtime.ranks import Ranks, get_world_ranks
from lattice_flows.storage.fit_summary import write_fit_summary
from lattice_flows.storage.locking import share_lease
from lattice_flows.storage.point_tables import PointSource, read_points
from lattice_flows.storage.run_directory import FitDirectory, PathArgument
from lattice_flows.targets.target import EnergyTarget
from lattice_flows.training.density.split import (
    PointSplit,
    estimate_mean,
    label_points,
    split_points,
)
from lattice_flows.training.model_builders.density_flow import DensityFlowBuilder, evaluate_log_q
from lattice_flows.training.model_checkpoint import ModelCheckpoint
from lattice_flows.training.stage import train_model

_DEFAULT_OPTIONS = Options()


def fit_density(
    data: PointSource,
    out: PathArgument,
    space: str,
    *,
    degrees: bool = False,
    test: PointSource | None = None,
    columns: Sequence[str | int] | None = None,
    overrides: Overrides | None = None,
    options: Options = _DEFAULT_OPTIONS,
) -> FitResult:
    """Fit a density on the "sphere" or "torus" to `data`, resuming from the directory `out`.

    `data` and `test` are text tables, .npy files or arrays, with one point per row: angles on a
    torus, and a unit vector or latitude and longitude on a sphere. `columns` selects theirs by
    name, or by number from 1. `test` has no effect on the model. `overrides` sets `FIT_KEYS`.
    """
    ranks, run_directory = get_world_ranks(), FitDirectory(out)
    read_table = partial(read_points, space=space, degrees=degrees, columns=columns)

    def prepare_fit() -> tuple[FitConfig, Space, PointSplit, tuple[np.ndarray, ...]]:
        validate_fit_keys(overrides or {})
        table = read_table(data)
        log_message(f"Read {table.description}.")
        keys = {
            "target": {"space": space, "dim": table.dim},
            "data": {"rows": table.points.shape[1], "sha256": table.sha256},
        }
        config = cast(FitConfig, load_config(keys, overrides, FitConfig))
        run_directory.require_compatible_config(config)
        manifold = SPACES[space](table.dim)
        split = split_points(manifold, table.points, config.data.validation_fraction, config.seed)
        if test is None:
            return config, manifold, split, ()
        test_table = read_table(test, label="test")
        if test_table.names != table.names and sorted(test_table.names) == sorted(table.names):
            test_table = read_table(test, label="test", columns=table.names)
        if test_table.dim != table.dim:
            raise InputError(
                f"--test has points in {test_table.dim} dimensions, and the data in {table.dim}. "
                "Give tables with the same columns."
            )
        labels = label_points(manifold, np.hstack([test_table.points, table.points]))
        test_labels, data_labels = np.split(labels, [test_table.points.shape[1]])
        return (
            config,
            manifold,
            split,
            (test_table.points, test_labels, np.isin(test_labels, data_labels)),
        )

    with abort_ranks_on_failure(ranks):
        config, manifold, split, test_set = ranks.run_on_root_rank(prepare_fit)
        with _start_fit(ranks, options, config, manifold, run_directory) as job:
            checkpoint = train_model(job, builder=DensityFlowBuilder(config, split))
            result = ranks.run_on_root_rank(_summarise_fit, config, checkpoint, split, test_set)
            ranks.run_on_root_rank(write_fit_summary, run_directory, result, split.training)
            return result


@contextlib.contextmanager
def _start_fit(
    ranks: Ranks, options: Options, config: FitConfig, space: Space, run_directory: FitDirectory
) -> Iterator[Job]:
    """As `start_job`, for a run without user code. The job's target is the uniform density."""
    if len(set(ranks.gather_values(os.path.realpath(run_directory.path)))) > 1:
        raise InputError("The ranks differ in run directory. Use a job array for separate runs.")
    with contextlib.ExitStack() as stack:
        devices = stack.enter_context(start_runtime(ranks, options, has_large_arrays=True))
        ranks.run_on_root_rank(lambda: stack.enter_context(run_directory.acquire_lock(config)))
        stack.enter_context(share_lease(run_directory.path, ranks))
        log_message("\n".join(devices))
        target = EnergyTarget(space, lambda _: jnp.zeros(()), "", lambda _: {})
        yield Job(ranks, options, config, target, run_directory, devices, "")


def _summarise_fit(
    config: FitConfig,
    checkpoint: ModelCheckpoint,
    split: PointSplit,
    test_set: tuple[np.ndarray, ...],
) -> FitResult:
    """`test_set` is empty, or has the points, their labels, and whether each is in the data."""
    architecture, model = checkpoint.architecture, checkpoint.restore_model()
    kernel_count = architecture.get("kernels", 0)
    result = FitResult(
        config.target.space,
        config.target.dim,
        config.seed,
        split.training.shape[1],
        split.validation.shape[1],
        architecture["mixture"],
        kernel_count,
        float(model.weights.get_value()[1]) if kernel_count else 0.0,
        int(checkpoint.get_latest_value("step")),
        checkpoint.get_latest_value("seconds"),
        Estimate(*architecture["validation"]),
    )
    if not test_set:
        return result
    points, labels, is_repeated = test_set
    log_q, is_new = evaluate_log_q(model, points), ~is_repeated
    has_both = is_new.any() and is_repeated.any()
    return dataclasses.replace(
        result,
        test_rows=len(log_q),
        repeated_test_rows=int(is_repeated.sum()),
        test_log_density=Estimate(*estimate_mean(log_q, labels)),
        new_test_log_density=(
            Estimate(*estimate_mean(log_q[is_new], labels[is_new])) if has_both else None
        ),
    )
