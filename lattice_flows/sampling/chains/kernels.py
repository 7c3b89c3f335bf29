"""The transition kernels: everything in which heat-bath and HMC chains differ on a device."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from gauge import hmc
from gauge.action_paths import estimate_scaled_derivative, scale_action
from gauge.actions import Action
from gauge.heatbath.algebra import LINK_REPRESENTATIONS
from gauge.heatbath.checkerboard import Checkerboard, build_weight_operand
from gauge.heatbath.in_sweep_estimator import InSweepEstimator
from gauge.heatbath.neighbour_table import list_staples
from gauge.heatbath.random_counter import RandomCounter
from gauge.heatbath.staple_weights import FIXED_COLUMN_COUNT
from gauge.lattice import Links
from gauge.term_selection import find_fermion_term
from lattice_flows.config.heatbath import HeatBathConfig
from lattice_flows.runtime.devices import compile_sharded_function

# Peak memory, in copies of the links in float64, of the neighbour table and of a fermion field.
_HEAT_BATH_LINK_COPIES, TABLE_COPIES = 6, 3
_HMC_LINK_COPIES, _FERMION_FIELD_COPIES = 18, 14


class PathOptions(NamedTuple):
    """How the chains of an integration interpret their couplings, and what they measure."""

    scales_all_terms: bool = False
    """Whether a coupling is the `fraction` of `scale_action` instead of β."""
    has_control_variates: bool = False


class ChainArguments(NamedTuple):
    """The inputs of a sweep that differ between chains, each `[chain]`."""

    couplings: Array | np.ndarray
    chain_indices: Array | np.ndarray


class SweepArguments(NamedTuple):
    """The inputs that all chains share. They are traced, so another value compiles nothing."""

    seed: ArrayLike
    sweep_index: ArrayLike
    sweep_count: ArrayLike
    over_relaxation_count: ArrayLike
    """Of a measured heat-bath sweep."""
    integrator_steps: tuple[Any, ...]
    """HMC's step size and step count; empty for the heat bath."""


class TransitionKernel(Protocol):
    """A Markov update of all links, called a sweep. It is hashable, and a key of compiled code.

    A state is one real array `[part, index, chain]`. `operands` is the result of `build_operands`.
    """

    info_names: ClassVar[tuple[str, ...]]
    """The keys of `get_info` that an ensemble records in its group `chain`."""
    has_step_size: ClassVar[bool]
    """Whether it reads `integrator_steps`, and `get_info` has what `StepSizeTuner` needs."""
    cold_start_width: ClassVar[float]
    """The bound on a cold start's random coordinates in the Lie algebra."""

    def __hash__(self) -> int:
        """Equal kernels share their compiled programs."""

    @classmethod
    def from_config(cls, config: HeatBathConfig, path_options: PathOptions) -> Self:
        """Return the kernel for the keys of `config` that apply to it."""

    @property
    def passes_per_sweep(self) -> int:
        """The number of updates of each link that a sweep counts as."""

    @property
    def column_count(self) -> int:
        """The number of columns of `run_measured_sweep`."""

    def estimate_device_bytes(self, action: Action, chain_count: int) -> int:
        """Return the peak memory of `chain_count` chains on one device."""

    def build_operands(self, mesh: Mesh, action: Any) -> Any:
        """Return the pytree of arrays that every device of `mesh` needs to update links."""

    def initialise_state(self, operands: Any, links: Links) -> Array:
        """Return the state with one chain per configuration of `links`."""

    def get_links(self, operands: Any, state: Array) -> Links:
        """Return the links of `state`, in float64."""

    def measure_loop_means(self, operands: Any, state: Array) -> dict[str, Array]:
        """Return the observables, such as "plaquette", that are faster to measure on `state`."""

    def get_info(self, state: Array) -> dict[str, Array]:
        """Return statistics of the sweeps that led to `state`, each `[chain]`."""

    def run_sweeps(
        self, operands: Any, state: Array, chains: ChainArguments, sweeps: SweepArguments
    ) -> Array:
        """Return `state` after `sweeps.sweep_count` sweeps."""

    def run_measured_sweep(
        self, operands: Any, state: Array, chains: ChainArguments, sweeps: SweepArguments
    ) -> tuple[Array, Array]:
        """Return `state` after one sweep, and `[column, chain]`.

        Column 0 is an unbiased estimate of dS/d(coupling), and the others have mean zero.
        """


@dataclass(frozen=True)
class HeatBathKernel:
    """A heat-bath pass and `over_relaxation_count` further passes, on a checkerboard."""

    info_names: ClassVar[tuple[str, ...]] = ()
    has_step_size: ClassVar[bool] = False
    cold_start_width: ClassVar[float] = 0.0

    over_relaxation_count: int
    precision: str
    estimator: InSweepEstimator

    @classmethod
    def from_config(cls, config: HeatBathConfig, path_options: PathOptions) -> Self:
        estimator = InSweepEstimator(path_options.has_control_variates)
        return cls(config.over_relaxations, config.precision, estimator)

    @property
    def passes_per_sweep(self) -> int:
        return 1 + self.over_relaxation_count

    @property
    def column_count(self) -> int:
        return self.estimator.column_count

    def estimate_device_bytes(self, action: Action, chain_count: int) -> int:
        neighbour_count = (len(action.lattice) - 1) * sum(
            len(staple.is_reversed) for staple in list_staples(action)
        )
        # Abelian links are swept as phases, but their measurement needs another scalar per link.
        link_bytes = 8 * (2 * LINK_REPRESENTATIONS[action.group].entry_count + 1)
        table_bytes = 4 * neighbour_count
        if not action.has_uniform_weights:
            table_bytes += 8 * FIXED_COLUMN_COUNT * 2 * (len(action.lattice) - 1)
        return action.link_count * (
            _HEAT_BATH_LINK_COPIES * chain_count * link_bytes + TABLE_COPIES * table_bytes
        )

    def build_operands(self, mesh: Mesh, action: Action) -> Checkerboard:
        return compile_operand_builder(mesh, Checkerboard.from_action)(
            action, build_weight_operand(action)
        )

    def initialise_state(self, operands: Checkerboard, links: Links) -> Array:
        return operands.pack_links(links, self.precision)

    def get_links(self, operands: Checkerboard, state: Array) -> Links:
        return operands.unpack_links(state)

    def measure_loop_means(self, operands: Checkerboard, state: Array) -> dict[str, Array]:
        return operands.measure_loop_means(state)

    def get_info(self, state: Array) -> dict[str, Array]:
        return {}

    def run_sweeps(
        self, operands: Checkerboard, state: Array, chains: ChainArguments, sweeps: SweepArguments
    ) -> Array:
        counter = create_counter(operands, chains, sweeps)
        return operands.run_sweeps(
            state, counter, jnp.asarray(sweeps.sweep_count), self.over_relaxation_count
        )

    def run_measured_sweep(
        self, operands: Checkerboard, state: Array, chains: ChainArguments, sweeps: SweepArguments
    ) -> tuple[Array, Array]:
        counter = create_counter(operands, chains, sweeps)
        return operands.run_measured_sweep(
            state, counter, jnp.asarray(sweeps.over_relaxation_count), self.estimator
        )


class _TrajectoryStatistics(NamedTuple):
    """The last entries of an HMC state, so that a checkpoint has them. Each is `[chain]`."""

    is_accepted: Array
    delta_hamiltonian: Array
    """Like `is_accepted`, of the last trajectory."""
    acceptance_sum: Array
    """Σ min(1, exp(-ΔH)) over all trajectories."""
    solver_failure_count: Array


_STATISTIC_COUNT = len(_TrajectoryStatistics._fields)


@dataclass(frozen=True)
class HmcKernel:
    """One trajectory of hybrid Monte Carlo, in float64. Its operand is the action."""

    info_names: ClassVar[tuple[str, ...]] = ("is_accepted", "delta_hamiltonian")
    has_step_size: ClassVar[bool] = True
    # A term such as arccos(tr U)² has no finite gradient exactly at the identity.
    cold_start_width: ClassVar[float] = 0.01
    passes_per_sweep: ClassVar[int] = 1
    column_count: ClassVar[int] = 1

    scales_all_terms: bool

    @classmethod
    def from_config(cls, config: HeatBathConfig, path_options: PathOptions) -> Self:
        return cls(path_options.scales_all_terms)

    def estimate_device_bytes(self, action: Action, chain_count: int) -> int:
        element, term = _get_element_spec(action), find_fermion_term(action)
        chain_bytes = _HMC_LINK_COPIES * action.link_count * element.size * element.dtype.itemsize
        if term:
            # At most two complex spin components per site, colour and pair of flavours.
            site_bytes = 16 * action.group.colour_count * term.flavour_count
            chain_bytes += _FERMION_FIELD_COPIES * math.prod(action.lattice) * site_bytes
        return chain_count * chain_bytes

    def build_operands(self, mesh: Mesh, action: Action) -> Action:
        return action

    def initialise_state(self, operands: Action, links: Links) -> Array:
        zeros = jnp.zeros(links[0].shape[-1])
        return _pack_state(links, _TrajectoryStatistics(*[zeros] * _STATISTIC_COUNT))

    def get_links(self, operands: Action, state: Array) -> Links:
        values, element = state[0, :-_STATISTIC_COUNT], _get_element_spec(operands)
        if jnp.issubdtype(element.dtype, jnp.complexfloating):
            values = jax.lax.complex(*jnp.split(values, 2))
        return tuple(values.reshape(len(operands.lattice), *element.shape, *operands.lattice, -1))

    def measure_loop_means(self, operands: Action, state: Array) -> dict[str, Array]:
        return {}

    def get_info(self, state: Array) -> dict[str, Array]:
        return _get_statistics(state)._asdict()

    def run_sweeps(
        self, operands: Action, state: Array, chains: ChainArguments, sweeps: SweepArguments
    ) -> Array:
        def run_trajectory(offset: Array, state: Array) -> Array:
            shifted_sweeps = sweeps._replace(sweep_index=sweeps.sweep_index + offset)
            return self._run_trajectory(operands, state, chains, shifted_sweeps)

        return jax.lax.fori_loop(0, sweeps.sweep_count, run_trajectory, state)

    def run_measured_sweep(
        self, operands: Action, state: Array, chains: ChainArguments, sweeps: SweepArguments
    ) -> tuple[Array, Array]:
        state = self._run_trajectory(operands, state, chains, sweeps)
        derivative, is_converged = self._estimate_derivative(
            operands, self.get_links(operands, state), jnp.asarray(chains.couplings)
        )
        return state.at[0, -1].add(~is_converged), derivative[None]

    def _build_chain_action(self, operands: Action, couplings: Array) -> Action:
        replace_coupling: Any = scale_action if self.scales_all_terms else Action.replace_beta
        return replace_coupling(operands, couplings)

    def _estimate_derivative(
        self, operands: Action, links: Links, couplings: Array
    ) -> tuple[Array, Array]:
        """Return dS/d(coupling), and whether its solver converged."""
        if self.scales_all_terms:
            return estimate_scaled_derivative(operands, links, couplings)
        return operands.compute_parameter_derivative(links, "beta"), jnp.ones(len(couplings), bool)

    def _run_trajectory(
        self, action: Action, state: Array, chains: ChainArguments, sweeps: SweepArguments
    ) -> Array:
        links, info = hmc.run_trajectory(
            self._build_chain_action(action, jnp.asarray(chains.couplings)),
            self.get_links(action, state),
            jnp.asarray(sweeps.seed, jnp.uint64),
            jnp.asarray(sweeps.sweep_index, jnp.uint64),
            chains.chain_indices,
            *sweeps.integrator_steps,
        )
        previous = _get_statistics(state)
        statistics = _TrajectoryStatistics(
            info.is_accepted.astype(float),
            info.delta_hamiltonian,
            previous.acceptance_sum + jnp.exp(-jnp.maximum(info.delta_hamiltonian, 0)),
            previous.solver_failure_count + ~info.is_converged,
        )
        return _pack_state(links, statistics)


TRANSITION_KERNELS: dict[str, type[TransitionKernel]] = {
    "heatbath": HeatBathKernel,
    "hmc": HmcKernel,
}
"""By the keys of `KERNEL_CAPABILITIES`."""


@functools.lru_cache(maxsize=8)
def compile_operand_builder(mesh: Mesh, build_operands: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `build_operands`, whose arguments and results every device of `mesh` has."""
    return compile_sharded_function(mesh, build_operands)


def create_counter(
    checkerboard: Checkerboard, chains: ChainArguments, sweeps: SweepArguments
) -> RandomCounter:
    """Return the counter of a heat-bath sweep at β = `chains.couplings`."""
    group = checkerboard.action.group
    return RandomCounter.from_beta(
        group, chains.couplings, sweeps.seed, sweeps.sweep_index, chains.chain_indices
    )


def _get_element_spec(action: Action) -> jax.ShapeDtypeStruct:
    return jax.eval_shape(lambda: action.group.build_identity(()))


def _pack_state(links: Links, statistics: _TrajectoryStatistics) -> Array:
    values = jnp.stack(links).reshape(-1, links[0].shape[-1])
    parts = [values.real, values.imag] if jnp.iscomplexobj(values) else [values]
    return jnp.concatenate([*parts, jnp.stack(statistics)])[None]


def _get_statistics(state: Array) -> _TrajectoryStatistics:
    return _TrajectoryStatistics(*state[0, -_STATISTIC_COUNT:])
