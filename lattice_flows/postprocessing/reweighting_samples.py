"""The samples of runs as reweighting sources, with the user's weight factors."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from lattice_flows.analysis.components import join_components
from lattice_flows.analysis.mixture import ReweightingSource
from lattice_flows.analysis.result import summarise_proposal_weights
from lattice_flows.analysis.reweighting import Reweighter
from lattice_flows.analysis.series import Column, LazyColumn, iterate_chunks, map_columns
from lattice_flows.config import TheoryConfig
from lattice_flows.errors import InputError
from lattice_flows.postprocessing.chain_replicas import ChainReplicas, find_unthermalised_columns
from lattice_flows.postprocessing.linear_parameters import LinearAction, get_parameters
from lattice_flows.postprocessing.replicas import Replicas
from lattice_flows.postprocessing.saved_tables import SavedTable
from lattice_flows.postprocessing.stored_measurements import iterate_stored_links

LinkFactor = Callable[[np.ndarray], Any]
ScalarFactor = Callable[[dict[str, np.ndarray]], Any]
_Groups = Sequence[tuple[Replicas, ReweightingSource]]


class Factors(NamedTuple):
    """The user's functions that return the logarithm of a further factor of the weight."""

    log_factor: LinkFactor | None = None
    scalar_log_factor: ScalarFactor | None = None

    @property
    def remedy(self) -> str:
        """What to suggest if the factors make the overlap too low."""
        if self.log_factor:
            return (
                "The cause is log_factor, which leaves too few stored configurations with weight. "
                "Make it vary less, raise sample.count, or lower sample.save_every in a new run."
            )
        return (
            "The cause is scalar_log_factor, which leaves too few samples with weight. Make it "
            "vary less, or raise sample.count."
        )


@dataclasses.dataclass
class Samples:
    """The `sources` that have the observables of `config`, and the `replicas` of each."""

    config: TheoryConfig
    replicas: list[Replicas]
    sources: list[ReweightingSource]
    names_without_error: set[str]
    is_stored: bool
    """Whether the rows are the stored configurations, and not all proposals."""
    saved_names: Sequence[str] = ()
    """The observables that come from saved measurements."""

    @functools.cached_property
    def reweighter(self) -> Reweighter:
        return Reweighter(self.sources, self.names_without_error)


def build_recorded_samples(config: TheoryConfig, groups: _Groups, factors: Factors) -> Samples:
    """Return the sources of `groups` with their recorded columns, and apply `factors`."""
    return Samples(
        config,
        [replicas for replicas, _ in groups],
        [_apply_factors(source, replicas, factors) for replicas, source in groups],
        {name for replicas, _ in groups for name in replicas.names_without_error},
        is_stored=bool(factors.log_factor),
    )


def build_saved_samples(table: SavedTable, groups: _Groups, factors: Factors) -> Samples:
    """Restrict the sources of `groups` to the rows of `table`, and apply `factors`."""
    samples = Samples(table.config, [], [], set(), True, table.names)
    for replicas, source in groups:
        samples.names_without_error |= replicas.names_without_error
        restricted = table.restrict_replicas(replicas)
        if not len(restricted.get_stored_steps()):
            continue
        columns = table.build_columns(restricted)
        source = _apply_factors(dataclasses.replace(source, observables={}), restricted, factors)
        source = source if factors.log_factor else _restrict_to_stored_steps(source, restricted)
        samples.replicas.append(restricted)
        samples.sources.append(dataclasses.replace(source, observables=columns))
        if isinstance(restricted, ChainReplicas):
            layout = restricted.build_stored_chain_layout()
            samples.names_without_error |= find_unthermalised_columns(columns, layout)
    return samples


def build_source(
    replicas: Replicas, action: LinearAction, label: str, solver_sample_count: int
) -> ReweightingSource:
    """Return all proposals of `replicas` as a source, with the terms of `action`.

    Its observables are the measured columns, so its weights have no sign yet. The MBAR solver gets
    the energies of the first `solver_sample_count` chain steps.
    """
    proposals = dataclasses.replace(replicas.proposals, sign=None)
    weights = summarise_proposal_weights(proposals, len(proposals))
    if not math.isfinite(weights.log_z):
        raise InputError(f"No proposal at {label} has a finite weight. Omit that run.")
    energies = action.build_energies(proposals.observables)
    solver_steps = slice(solver_sample_count)
    solver_energies = np.array([replicas.chain.history(each, solver_steps) for each in energies])
    theory = cast(TheoryConfig, replicas.config).theory
    return ReweightingSource(
        couplings=action.compute_couplings(get_parameters(theory)),
        label=label,
        log_weight=LazyColumn(len(proposals), proposals.log_weights),
        energies=energies,
        observables=proposals.observables,
        summary=weights,
        solver_energies=solver_energies[:, np.isfinite(solver_energies).all(axis=0)],
        has_absolute_weights=replicas.has_absolute_log_z,
    )


def _apply_factors(
    source: ReweightingSource, replicas: Replicas, factors: Factors
) -> ReweightingSource:
    """Return `source` with whichever of the user's `factors` are given."""
    log_factor, scalar_log_factor = factors
    if scalar_log_factor:
        column = _build_scalar_factor_column(scalar_log_factor, replicas.proposals.observables)
        source = dataclasses.replace(source, log_factor=column)
    return _apply_link_factor(source, replicas, log_factor) if log_factor else source


def _apply_link_factor(
    source: ReweightingSource, replicas: Replicas, log_factor: LinkFactor
) -> ReweightingSource:
    """Restrict `source` to the stored configurations, and evaluate `log_factor` on their links."""
    batches = (batch for each in replicas.ensembles for batch in iterate_stored_links(each))
    factors = np.concatenate(
        [
            _validate_log_factors("log_factor", list(map(log_factor, batch)), len(batch))
            for batch in batches
        ]
    )
    source, factors = _restrict_to_stored_steps(source, replicas), replicas.sort_by_step(factors)
    if source.log_factor is not None:
        factors += source.log_factor[:]
    return dataclasses.replace(source, log_factor=factors)


def _restrict_to_stored_steps(source: ReweightingSource, replicas: Replicas) -> ReweightingSource:
    """Return `source` at the stored steps. They are states of the chain, so each has weight Z."""
    steps, factors = replicas.get_stored_steps(), source.log_factor
    return dataclasses.replace(
        source,
        log_weight=np.full(len(steps), source.summary.log_z),
        energies=[replicas.chain.read_at_steps(each, steps) for each in source.energies],
        observables={
            name: replicas.chain.read_at_steps(each, steps)
            for name, each in source.observables.items()
        },
        log_factor=None if factors is None else replicas.chain.read_at_steps(factors, steps),
        scale_noise=_compute_z_noise(source, steps),
    )


def _build_scalar_factor_column(
    log_factor: ScalarFactor, observables: Mapping[str, Column]
) -> Column:
    def evaluate_factor(*columns: np.ndarray) -> np.ndarray:
        # Non-finite proposals were rejected, so they are not passed to `log_factor`.
        is_finite = np.isfinite(columns[list(observables).index("plaquette")])
        finite_columns = {
            name: values[is_finite] for name, values in zip(observables, columns, strict=True)
        }
        factors = np.zeros(len(is_finite))
        factors[is_finite] = _validate_log_factors(
            "scalar_log_factor", log_factor(join_components(finite_columns)), int(is_finite.sum())
        )
        return factors

    return map_columns(evaluate_factor, *observables.values())


def _compute_z_noise(source: ReweightingSource, steps: np.ndarray) -> np.ndarray:
    """Return Σ (w / Z − 1) / row_count over the proposals from each of `steps` to the next.

    These are the contributions to the relative error of Z, [stored configuration].
    """
    row_count, noise = len(source.log_weight), np.zeros(len(steps))
    for rows in iterate_chunks(row_count):
        log_weights = source.log_weight[rows] - source.summary.log_z
        excess = np.expm1(np.where(np.isfinite(log_weights), log_weights, -np.inf))
        step_indices = np.searchsorted(steps[1:], np.arange(rows.start, rows.stop), "right")
        noise += np.bincount(step_indices, excess / row_count, len(steps))
    return noise


def _validate_log_factors(argument_name: str, returned: Any, row_count: int) -> np.ndarray:
    values = np.asarray(returned)
    if values.shape != (row_count,) or values.dtype.kind not in "fiu":
        raise InputError(
            f"{argument_name} returned {values.dtype} of shape {values.shape} for {row_count} "
            "configurations. Return one real number for each: the logarithm of a positive factor."
        )
    if not (values < np.inf).all():
        raise InputError(
            f"{argument_name} returned NaN or +inf. Return a finite number, or -inf for zero."
        )
    return values.astype(float)
