"""Reweighting of pooled runs: their recorded columns, saved measurements and users' functions."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, cast

from lattice_flows.analysis.diagnostics import Diagnostic
from lattice_flows.analysis.means import ArrayMean, Mean
from lattice_flows.analysis.mixture import compute_solver_sample_count, order_by_overlap
from lattice_flows.analysis.overlap import NEARER_RUN_REMEDY
from lattice_flows.analysis.quantities import SIGN_WEIGHT_NAME, UNDEFINED_MEAN
from lattice_flows.analysis.reweighting import ReweightedPoint, Reweighter, ReweightingTarget, Table
from lattice_flows.analysis.series import concatenate_tables
from lattice_flows.config import TheoryConfig
from lattice_flows.postprocessing import theta as theta_term
from lattice_flows.postprocessing.annealing import AnnealingEstimator
from lattice_flows.postprocessing.chain_replicas import pool_replicas
from lattice_flows.postprocessing.derived_observables import DerivedObservables
from lattice_flows.postprocessing.linear_parameters import (
    LOOP_KEYS,
    LinearAction,
    Point,
    format_point,
    get_parameters,
    replace_parameters,
)
from lattice_flows.postprocessing.observable_selection import select_averages
from lattice_flows.postprocessing.replicas import merge_configs
from lattice_flows.postprocessing.reweighting_request import group_runs
from lattice_flows.postprocessing.reweighting_samples import (
    Factors,
    Samples,
    build_recorded_samples,
    build_saved_samples,
    build_source,
)
from lattice_flows.postprocessing.saved_tables import list_saved_tables
from lattice_flows.postprocessing.user_quantities import UserQuantities
from lattice_flows.storage.ensemble import Ensemble


class PointEstimate(NamedTuple):
    """The reweighted averages at `point`."""

    point: Point
    primary: tuple[Samples, ReweightedPoint]
    """What gives log Z."""
    origins: dict[str, tuple[Samples, ReweightedPoint]]
    """What gives each observable."""
    diagnostics: list[Diagnostic]
    """Those of `primary`, without those of the runs."""

    def estimate_mean(self, name: str) -> Mean:
        """Return the observable `name`; a saved one is undefined if its rows overlap too little."""
        samples, reweighted = self.origins[name]
        mean = reweighted.averages.estimate_mean(name)
        if samples is not self.primary[0] and reweighted.diagnostics:
            if isinstance(mean, ArrayMean):
                return ArrayMean((UNDEFINED_MEAN,) * len(mean.components), mean.coordinates)
            return UNDEFINED_MEAN
        if self.point.get("theta") == 0:
            return theta_term.get_exact_means(samples.config).get(name, mean)
        return mean

    def list_components(self, name: str) -> list[str]:
        """Return the scalars of the observable or component `name`, or raise `InputError`."""
        averages = {each: origin[1].averages for each, origin in self.origins.items()}
        return select_averages(averages, name).list_components(name)

    def collect_diagnostics(self, name: str) -> list[Diagnostic]:
        """Return `diagnostics`, or else those of the samples of the observable `name`."""
        return self.diagnostics or self.origins[name][1].diagnostics


class RunReweighter:
    """The samples of `ensembles` with the user's `factors`, for points that have `keys`.

    The runs of `reference` are the first source, to whose log Z that of chains is relative.
    """

    def __init__(
        self,
        ensembles: Mapping[str, Ensemble],
        keys: Collection[str],
        user_quantities: UserQuantities,
        factors: Factors,
    ) -> None:
        self.ensembles, self.factors, self._user_quantities = ensembles, factors, user_quantities
        grouped = group_runs(ensembles)
        groups = [pool_replicas(runs) for _, runs in grouped]
        self.reference, configs = groups[0], [cast(TheoryConfig, each.config) for each in groups]
        self.config = config = merge_configs(configs)
        self.action = LinearAction(config.theory, keys, ensembles)
        sample_count = compute_solver_sample_count(len(groups))
        pairs = [
            (each, build_source(each, self.action, format_point(point), sample_count))
            for each, (point, _) in zip(groups, grouped, strict=True)
        ]
        if len(grouped[0][0]) > 1:
            pairs = [pairs[index] for index in order_by_overlap([each for _, each in pairs])]
        self.sources = [source for _, source in pairs]
        self.sampled_points = [get_parameters(each.theory) for each in configs]
        self._recorded = build_recorded_samples(config, pairs, factors)
        columns = concatenate_tables([each.proposals.observables for each in groups])
        self.tables = list_saved_tables(ensembles, config, columns)
        self._saved = [build_saved_samples(table, pairs, factors) for table in self.tables]
        self._unfactored = Reweighter(self.sources) if any(factors) else None
        # An unreliable run undersamples its mixture component, which no point's weights can detect.
        self.diagnostics = [
            diagnostic for each in groups for diagnostic in each.collect_diagnostics()
        ]
        for name, ensemble in ensembles.items():
            if ensemble.annealing_weights and not ensemble.chain_count:
                self.diagnostics += AnnealingEstimator({name: ensemble}).collect_diagnostics()

    def estimate_points(self, points: Sequence[Point]) -> Iterator[PointEstimate]:
        """Yield the estimate at each of `points`."""
        # The analysed columns depend on these keys, so each pass has one value of them.
        for _, group in itertools.groupby(
            points, lambda point: list(map(point.get, ("theta", *LOOP_KEYS)))
        ):
            batch = list(group)
            selected, remedies = self._select_samples(batch[0]), self._list_remedies(batch)
            iterators = [
                each.reweighter.estimate_points(*self._build_targets(each, batch, remedies))
                for each in selected
            ]
            for point, *reweighted in zip(batch, *iterators, strict=True):
                yield self._combine_samples(point, list(zip(selected, reweighted, strict=True)))

    def estimate_by_row(
        self, samples: Samples, point: Point, column_names: Collection[str]
    ) -> ReweightedPoint:
        """Return the means of `column_names` at `point`, with a series entry for each row."""
        (target,), build_columns = self._build_targets(samples, [point], [""])
        names = {*column_names, SIGN_WEIGHT_NAME}
        (reweighted,) = samples.reweighter.estimate_points(
            [target._replace(derived={})],
            lambda table: {key: each for key, each in build_columns(table).items() if key in names},
            is_by_row=True,
        )
        return reweighted

    def _combine_samples(
        self, point: Point, parts: list[tuple[Samples, ReweightedPoint]]
    ) -> PointEstimate:
        functions = self._user_quantities.add_to_averages(*(each.averages for _, each in parts))
        primary, *saved = parts
        averages, diagnostics = primary[1].averages, primary[1].diagnostics
        origins = dict.fromkeys(averages.names, primary)
        for part in saved:
            names = [name for name, each in functions.items() if each is part[1].averages]
            origins |= dict.fromkeys([*part[0].saved_names, *names], part)
        if point.get("theta") and not (diagnostics or self.diagnostics):
            diagnostics = theta_term.diagnose_theta(averages, point["theta"])
        return PointEstimate(point, primary, origins, diagnostics)

    def _select_samples(self, point: Point) -> list[Samples]:
        """Return the primary samples and the saved ones. With a flowed Q, all must have that Q."""
        if "theta" not in point or self.config.theory.has_topological_charge:
            return [self._recorded, *self._saved]
        for samples in self._saved:
            if "flowed_charge" in samples.saved_names and len(samples.sources) == len(self.sources):
                return [samples]
        flow_times = self.config.observables.flow_times
        saved = (each for each in self._saved if each.config.observables.flow_times == flow_times)
        return [self._recorded, *saved]

    def _build_targets(
        self, samples: Samples, points: Sequence[Point], remedies: Sequence[str]
    ) -> tuple[list[ReweightingTarget], Callable[[Table], Table]]:
        """Return the targets of `points`, and the function from measured to analysed columns."""
        theta, measured = points[0].get("theta"), samples.sources[0].observables
        theory = replace_parameters(self.config.theory, points[0])
        config = samples.config.model_copy(update={"theory": theory})
        derived = DerivedObservables.from_columns(config, measured)

        def build_columns(table: Table) -> Table:
            columns = derived.build_columns(table)
            return columns if theta is None else theta_term.add_theta_columns(columns, theta)

        targets = []
        for point, remedy in zip(points, remedies, strict=True):
            quantities = derived.build_quantities(point["beta"])
            if theta is not None:
                quantities = theta_term.connect_susceptibility(
                    quantities, measured, theory.cell_count
                )
            targets.append(
                ReweightingTarget(self.action.compute_couplings(point), quantities, remedy)
            )
        return targets, build_columns

    def _list_remedies(self, points: Sequence[Point]) -> list[str]:
        """Return what to suggest at each of `points` if its overlap is low."""
        keys = [key for key in points[0] if key != "theta"]
        sampled_values = {tuple(map(each.get, keys)) for each in self.sampled_points}
        nearer_remedy = NEARER_RUN_REMEDY.replace("beta", " and ".join(keys))
        remedies = [
            "Raise sample.count." if tuple(map(each.get, keys)) in sampled_values else nearer_remedy
            for each in points
        ]
        if not self._unfactored:
            return remedies
        # A factor is the cause at each point whose overlap is sufficient without it.
        targets = [ReweightingTarget(self.action.compute_couplings(each), {}) for each in points]
        unfactored = self._unfactored.estimate_points(targets, lambda _: {})
        return [
            remedy if each.diagnostics else self.factors.remedy
            for remedy, each in zip(remedies, unfactored, strict=True)
        ]
