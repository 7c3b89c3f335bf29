"""The parameters of a thermodynamic integration that follow from its config alone."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gauge.action_paths import ActionPath, Segments
from gauge.actions import Action
from gauge.heatbath.interpolation import LoopDifference
from gauge.random_streams import StreamDomain
from lattice_flows.analysis.integration.measurements import HOT
from lattice_flows.analysis.integration.node_placement import compute_default_node_count
from lattice_flows.analysis.integration.quadrature import QuadratureRule
from lattice_flows.config import TheoryConfig
from lattice_flows.config.start_theory import (
    find_start_beta,
    resolve_segments,
    resolve_start_theory,
    select_path_kernel,
)
from lattice_flows.config.theory import Theory
from lattice_flows.sampling.chains.chain_states import ChainSettings
from lattice_flows.sampling.chains.kernels import PathOptions
from lattice_flows.targets.builders import build_action

WARM_UP_RELAXATIONS = 2
PILOT_WARM_UP_SWEEPS = 32

# Over-relaxation conserves the energy, so the plain method gains too little from it. The control
# variates change in every pass, but SU(3)'s crossover also needs the energy itself to change.
_DEFAULT_OVER_RELAXATIONS = {"u1": 4, "su2": 8, "su3-diag": 4, "su3": 3}
_PILOT_PASS_COUNT, _MIN_PILOT_SWEEP_COUNT = 160, 32
# Strong coupling ends near beta = _CROSSOVER_FACTOR * (group.dimension + 1).
_CROSSOVER_FACTOR = 0.65
# Neither end of a path between two actions is special, so its quadrature is nearly in λ itself.
_FRACTION_SCALE = 10.0
# The fraction of the warm-up in which hot starts reach their couplings.
_RAMP_FRACTION = 0.75


@dataclass(frozen=True)
class IntegrationPlan:
    """The action, pilot nodes and chain settings of the integration in `config`."""

    config: TheoryConfig

    @cached_property
    def action(self) -> Action:
        return build_action(self.config.theory)

    @cached_property
    def start_theory(self) -> Theory | None:
        """The theory of `[path.from]`, if the config has one."""
        return resolve_start_theory(self.config)

    @cached_property
    def action_path(self) -> ActionPath | None:
        """The path between two actions, unless only β changes or the path starts from S = 0."""
        if not self.start_theory or find_start_beta(self.config) is not None:
            return None
        segments = Segments(*resolve_segments(self.config))
        return ActionPath.from_actions(build_action(self.start_theory), self.action, segments)

    @cached_property
    def kernel_name(self) -> str:
        return select_path_kernel(self.config)

    @property
    def path_options(self) -> PathOptions:
        """The absolute log Z needs a path from S = 0, which β alone may not reach."""
        start = self.start_theory
        is_absolute = start.is_action_zero if start else not self.config.path.from_beta
        return PathOptions(
            scales_all_terms=is_absolute and not self.action.is_zero_at_zero_beta,
            has_control_variates=self.config.sample.method == "controlled-integration",
        )

    @property
    def passes_per_sweep(self) -> int:
        """The heat-bath and over-relaxation passes in each measured sweep; 1 for a trajectory."""
        if self.kernel_name == "hmc":
            return 1
        configured_count = self.config.path.over_relaxations
        default_count = (
            _DEFAULT_OVER_RELAXATIONS[self.config.theory.group]
            if self.path_options.has_control_variates
            else 0
        )
        return 1 + (default_count if configured_count is None else configured_count)

    @property
    def pilot_sweep_count(self) -> int:
        return max(_PILOT_PASS_COUNT // self.passes_per_sweep, _MIN_PILOT_SWEEP_COUNT)

    @cached_property
    def pilot_rule(self) -> QuadratureRule:
        path, action = self.config.path, self.action.loop_action
        scale, start = self._crossover_beta, find_start_beta(self.config)
        if start is None:
            node_count = compute_default_node_count(0, max(self._sizing_action.beta, scale), scale)
            if self._segment_count > 1:
                # Each node then has more chains, and the integrand is smoother.
                node_count //= 2
            return QuadratureRule.from_interval(
                0.0, 1.0, path.nodes or node_count, _FRACTION_SCALE, "fraction"
            )
        stop, coupling_name = action.beta, "beta"
        if self.path_options.scales_all_terms:
            stop, scale, coupling_name = 1.0, scale / max(action.beta, scale), "fraction"
        node_count = path.nodes or compute_default_node_count(start, stop, scale)
        return QuadratureRule.from_interval(start, stop, node_count, scale, coupling_name)

    @cached_property
    def chain_settings(self) -> ChainSettings:
        """The chains in the order `[start, node, segment]`, at the pilot's couplings."""
        config, betas = self.config, self.pilot_rule.betas.repeat(self._segment_count)
        heatbath_config = config.heatbath.model_copy(
            update={"over_relaxations": self.passes_per_sweep - 1, "start": "both"}
        )
        is_hot_start = np.repeat(np.arange(2) == HOT, len(betas))
        return ChainSettings(
            self._sizing_action,
            np.tile(betas, 2),
            is_hot_start,
            self.kernel_name,
            heatbath_config,
            config.hmc,
            config.seed,
            StreamDomain.INTEGRATION,
            self.path_options,
            self.action_path,
        )

    @property
    def rounding_bias(self) -> float:
        """A bound on the energy's bias: links drift off the group until a heat-bath pass."""
        loop_weight_sum = sum(map(abs, self.action.loop_action.loop_weights.values()))
        if self.action_path and self.kernel_name != "hmc":
            loop_weight_sum = max(LoopDifference.from_path(self.action_path, False).weight_sum, 1)
        precision = "float64" if self.kernel_name == "hmc" else self.config.heatbath.precision
        return float(np.finfo(precision).eps) * (1 + self.passes_per_sweep) * loop_weight_sum

    def compute_warm_up_factors(self, fractions: np.ndarray) -> np.ndarray:
        """Return the factors of S_λ, `[sweep, start, 1]`, at `fractions` `[sweep]` of the warm-up.

        They anneal the hot starts of `action_path` in even steps of asinh(β / crossover).
        """
        ratio = max(self._sizing_action.beta / self._crossover_beta, 1)
        factors = np.ones((len(fractions), 2, 1))
        ramp = np.sinh(math.asinh(ratio) * fractions / _RAMP_FRACTION) / ratio
        factors[:, HOT, 0] = np.minimum(ramp, 1)
        return factors

    @property
    def _segment_count(self) -> int:
        return self.action_path.segments.slab_count if self.action_path else 1

    @property
    def _crossover_beta(self) -> float:
        action = self.action.loop_action
        return _CROSSOVER_FACTOR * (action.group.dimension + 1) / max(action.loops[0][0], 1)

    @cached_property
    def _sizing_action(self) -> Action:
        """The end of the path that needs more memory and smaller steps, at the larger β."""
        if not (self.action_path and self.start_theory):
            return self.action
        theories = self.config.theory, self.start_theory
        theory = max(theories, key=lambda each: (bool(each.fermions), each.is_improved))
        return build_action(theory).replace_beta(max(each.beta for each in theories))


def compute_warm_up_betas(rule: QuadratureRule, fractions: np.ndarray) -> np.ndarray:
    """Return the couplings `[sweep, start, node]` at `fractions` `[sweep]` of the warm-up.

    A hot start is annealed through the nodes below its own, which are densest where the field
    relaxes most slowly. A quench would freeze defects.
    """
    beta_grid = np.sort(rule.betas)
    lower_coordinates = np.linspace(
        0, math.asinh(beta_grid[0] / rule.scale), len(beta_grid), endpoint=False
    )
    beta_grid = np.unique([*rule.scale * np.sinh(lower_coordinates), *beta_grid])
    grid_positions = np.outer(fractions / _RAMP_FRACTION, np.searchsorted(beta_grid, rule.betas))
    betas = np.tile(rule.betas, (len(fractions), 2, 1))
    betas[:, HOT] = np.minimum(
        np.interp(grid_positions, np.arange(len(beta_grid)), beta_grid), rule.betas
    )
    return betas
