"""Target distributions: a gauge theory, or a user's energy on a torus or sphere."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from gauge.actions import Action
from gauge.fermions.measurements import FERMION_ACTION_NAME
from gauge.lattice import Links, apply_gauge_transformation, to_stored
from gauge.random_streams import RandomStreams
from gauge.term_selection import remove_fermions
from lattice_flows.errors import InputError
from lattice_flows.manifolds.flow import Flow
from lattice_flows.manifolds.spaces import Space, Sphere
from lattice_flows.models import weighted_flow
from lattice_flows.models.model import Model

MeasurementFunction = Callable[[Any], dict[str, Array]]
"""Maps a batch of points to each observable's values, `[batch]`."""

_GROUP_CONVENTIONS = {
    "u1": "]: the angle a of U = exp(ia), with N = 1",
    "su2": ", i, j]: complex SU(2) matrices, with N = 2",
    "su3-diag": ", 2]: the angles a, b of U = diag(exp(ia), exp(ib), exp(-ia-ib)), with N = 3",
    "su3": ", i, j]: complex SU(3) matrices, with N = 3",
}


class Target(ABC):
    """A density exp(-action). Points are trees of arrays with the batch last.

    A target is a pytree whose leaves are the parameters of a gauge action, if any.
    """

    dataset_name: ClassVar[str]
    """The name of the stored points' dataset, in an ensemble's group `configurations`."""
    measure_observables: MeasurementFunction

    @property
    @abstractmethod
    def conventions(self) -> str:
        """The action, the measure and the layout of stored points, for an ensemble's attribute."""

    @abstractmethod
    def draw_points(self, model: Any, streams: RandomStreams) -> tuple[Any, Array]:
        """Return one point of `model` per stream, and its log q, `[batch]`."""

    @abstractmethod
    def compute_action(self, points: Any) -> Array:
        """Return the action of each of `points`, `[batch]`."""

    @abstractmethod
    def convert_to_stored(self, points: Any, streams: RandomStreams) -> Array:
        """Return `points` in the file layout, `[batch, ...]`."""

    @abstractmethod
    def create_example_batch(self) -> Any:
        """Return a batch of one point, for shape inference."""

    @property
    @abstractmethod
    def proposal_cost(self) -> int:
        """The cost of one proposal, in units of about one coordinate."""

    def evaluate_points(self, points: Any) -> tuple[Array, dict[str, Array]]:
        """Return the action and the observables of `points`."""
        observables = self.measure_observables(points)
        return self.compute_action(points), observables

    def check_actions(self, actions: np.ndarray) -> None:  # noqa: B027
        """Raise `InputError` if user code gave invalid `actions`.

        By default nothing is raised, and such proposals are rejected.
        """

    def create_undefined_error(self) -> InputError:
        """Return the error for an action that is NaN or -inf."""
        return InputError("The action is not defined at every point.")

    def infer_output_shape(self, function: Callable[[Any], Any]) -> Any:
        """Return the shapes and dtypes of `function` on a batch of one point, by tracing only."""
        with jax.enable_x64(True):
            return jax.eval_shape(lambda: function(self.create_example_batch()))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GaugeTarget(Target):
    """The Boltzmann distribution of the action `theory`. Points are `Links`."""

    dataset_name: ClassVar[str] = "links"
    theory: Action
    measure_observables: MeasurementFunction
    """Stored as a `Partial`: the function is static, and its bound arguments are leaves."""

    def __post_init__(self) -> None:
        if not isinstance(self.measure_observables, Partial):
            object.__setattr__(self, "measure_observables", Partial(self.measure_observables))

    @property
    def conventions(self) -> str:
        theory = self.theory
        site_axes = ", ".join(f"x{axis}" for axis in range(len(theory.lattice)))
        group_conventions = _GROUP_CONVENTIONS[theory.group.name]
        boundary = f"periodic in {len(theory.lattice)} dimensions"
        if not theory.has_uniform_weights:
            weights = theory.plaquette_weights.format_definition(len(theory.lattice))
            boundary = f"{weights}; links are {boundary}"
        return (
            f"S = {theory.format_formula()}; {boundary}; "
            "U_p(x) = U_mu(x) U_nu(x+mu) U_mu(x+nu)^dagger U_nu(x)^dagger; "
            "Haar measure normalised to 1; log weight = -action - log_q; "
            f"links are [row, mu, {site_axes}{group_conventions}, in a random gauge"
        )

    def draw_points(self, model: Model, streams: RandomStreams) -> tuple[Links, Array]:
        return self.adapt_model(model).sample_links(streams, self.theory.lattice)

    def adapt_model(self, model: Model) -> Model:
        """Return the density of the proposals of `model`, with this theory's twist or boundary."""
        if self.theory.has_uniform_weights:
            return model
        return weighted_flow.adapt_model(model, self.theory.plaquette_weights)

    def compute_action(self, points: Links) -> Array:
        return self.theory(points)

    def evaluate_points(self, points: Links) -> tuple[Array, dict[str, Array]]:
        """The measurement of fermions includes their determinant, so it is not computed again."""
        observables = self.measure_observables(points)
        if FERMION_ACTION_NAME not in observables:
            return self.theory(points), observables
        return remove_fermions(self.theory)(points) + observables[FERMION_ACTION_NAME], observables

    def convert_to_stored(self, points: Links, streams: RandomStreams) -> Array:
        """Return `points` in the file layout, in a random gauge drawn from `streams`."""
        group = self.theory.group
        gauge = group.transform_uniforms(
            streams.sample_coarse_uniform((group.dimension, *self.theory.lattice))
        )
        return to_stored(group, apply_gauge_transformation(group, points, gauge))

    def create_example_batch(self) -> Links:
        lattice = self.theory.lattice
        return (self.theory.group.build_identity((*lattice, 1)),) * len(lattice)

    @property
    def proposal_cost(self) -> int:
        # The fixed cost per plaquette equals that of seven coordinates.
        return self.theory.plaquette_count * (self.theory.group.dimension + 7)


@jax.tree_util.register_static
@dataclass(frozen=True)
class EnergyTarget(Target):
    """The density exp(-energy) on `space`. Points are `[coordinate, batch]`."""

    dataset_name: ClassVar[str] = "points"
    space: Space
    energy: Callable[[Array], Array]
    """Maps one point, `[coordinate]`, to a scalar."""
    energy_location: str
    """The location of `energy`, as `file.py:name` or `module:name`."""
    measure_observables: MeasurementFunction

    @property
    def conventions(self) -> str:
        dim = self.space.dim
        coordinates = (
            f"unit vectors of length {dim + 1} on S^{dim}"
            if isinstance(self.space, Sphere)
            else f"{dim} angles from 0 to 2 pi on T^{dim}"
        )
        return (
            "action = energy; uniform measure normalised to 1; log weight = -action - log_q; "
            f"points are [row, coordinate]: {coordinates}"
        )

    def draw_points(self, model: Flow, streams: RandomStreams) -> tuple[Array, Array]:
        return model.transform_uniforms(streams.sample_uniform((model.uniform_count,)))

    def compute_action(self, points: Array) -> Array:
        return jax.vmap(self.energy)(points.T)

    def convert_to_stored(self, points: Array, streams: RandomStreams) -> Array:
        return points.T

    def create_example_batch(self) -> Array:
        return jnp.zeros((self.space.size, 1))

    @property
    def proposal_cost(self) -> int:
        # Each coordinate evaluates one network.
        return 64 * self.space.size

    def check_actions(self, actions: np.ndarray) -> None:
        if not (actions > -np.inf).all():
            raise self.create_undefined_error()

    def create_undefined_error(self) -> InputError:
        return InputError(
            f"{self.energy_location} gives NaN or -inf at some points. Make it defined "
            "at every point, with +inf where the density is zero and every index in range, "
            "and start a new run."
        )
