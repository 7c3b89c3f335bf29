"""A trained model, for use from Python."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from gauge import compiler
from gauge.formats.encoding import GROUP_TOLERANCE, compute_distance_from_group
from gauge.lattice import from_stored
from lattice_flows.config import Config, TheoryConfig
from lattice_flows.config.fit import FitConfig
from lattice_flows.config.loading import Overrides, load_config
from lattice_flows.errors import InputError
from lattice_flows.manifolds.flow import Flow
from lattice_flows.manifolds.validation import convert_to_real, validate_points
from lattice_flows.models.model import Model
from lattice_flows.models.weighted_flow import adapt_model
from lattice_flows.sampling.fitted_points import draw_fitted_points
from lattice_flows.sampling.proposal_generator import ProposalGenerator
from lattice_flows.storage.run_directory import FitDirectory, PathArgument, RunDirectory
from lattice_flows.targets.builders import build_target
from lattice_flows.targets.plaquette_weights import build_plaquette_weights
from lattice_flows.training.model_reuse import check_lattice_compatibility, load_trained_checkpoint
from lattice_flows.training.user_model.loading import load_factory


class TrainedModel:
    """The trained flow of `run`, in float64, with links or points in the stored layout.

    It executes the run's `model.factory`, if there is one.
    """

    def __init__(self, run: PathArgument) -> None:
        is_fit = FitDirectory(run).settings.exists()
        run_directory = FitDirectory(run) if is_fit else RunDirectory(run)
        self.config = run_directory.read_config()
        checkpoint = load_trained_checkpoint(run_directory)
        if self.config.sample.method == "annealing":
            raise InputError(
                f"{run_directory.path} holds an annealed path, which has no density. "
                "Draw from it with `lattice-flows sample`."
            )
        self._checkpoint = checkpoint
        with jax.enable_x64(True):
            self._model = checkpoint.restore_model(self.config)
            self._factory = self.config.model.factory and load_factory(
                self.config, checkpoint.architecture
            )
        self._compiled_log_q = compiler.compile_function(_compute_log_q)

    @property
    def flow(self) -> Any:
        """The model itself: a `Model` of links or a `Flow`, or the object of `model.factory`."""
        return self._model.unwrap_model() if self._factory else self._model

    def draw(
        self, count: int, seed: int, lattice: Sequence[int] | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `count` proposals `[row, …]` and their log weights -S - log q, `[row]`.

        `lattice` replaces the run's. Unweighted averages of proposals are biased, except for a
        fitted density, whose log weights are 0.
        """
        if not isinstance(count, Integral) or count < 0:
            raise InputError(f"count must be an integer >= 0, got {count!r}.")
        overrides = {"seed": np.asarray(seed).tolist()}
        if lattice is not None:
            overrides["theory.lattice"] = np.asarray(lattice).tolist()
        with jax.enable_x64(True):
            config = self._load_compatible_config(overrides)
            if isinstance(config, FitConfig):
                return draw_fitted_points(self._model, count, config.seed)
            model = self._get_model(
                config.theory.lattice if isinstance(config, TheoryConfig) else ()
            )
            generator = ProposalGenerator(model, build_target(config))
            return generator.generate_configurations(seed, np.arange(count))

    def log_q(self, rows: ArrayLike) -> Any:
        """Return log q `[row]` of points `[row, coordinate]`, or of links on any lattice.

        Under `jax.jit`, `jax.grad` and `jax.vmap`, the values of `rows` are not validated, and the
        row axis may be absent. The result then has the precision of the caller's mode.
        """
        is_traced = isinstance(rows, jax.core.Tracer)
        try:
            array: Any = rows if is_traced else np.asarray(rows)
            # Other values than those of `rows` must stay concrete inside the caller's trace.
            with jax.core.eval_context(), jax.enable_x64(True):
                row_shape = self._get_row_shape()
                has_row_axis = not is_traced or array.ndim != len(row_shape)
                _check_shape(array.shape, ["row"] * has_row_axis + row_shape)
                model = self._get_density(array.shape[has_row_axis:])
            if not is_traced:
                is_gauge_theory = isinstance(self.config, TheoryConfig)
                array = (self._validate_links if is_gauge_theory else self._validate_points)(array)
        except ValueError as error:
            raise InputError(f"log_q: {error}.") from None
        if is_traced:
            log_q = _trace_log_q(model, array if has_row_axis else array[None])
            return log_q if has_row_axis else log_q[0]
        if not len(array):
            return np.empty(0)
        with jax.enable_x64(True):
            return np.asarray(self._compiled_log_q(model, array))

    def _get_row_shape(self) -> list[int | str]:
        """Return the shape of one row, in which a name stands for any extent."""
        if not isinstance(self.config, TheoryConfig):
            return [self._model.base.space.size]
        group, dimension_count = self._model.group, len(self.config.theory.lattice)
        element = jax.eval_shape(lambda: group.to_stored(group.build_identity(())))
        return [dimension_count, *(f"L{axis}" for axis in range(dimension_count)), *element.shape]

    def _get_density(self, row_shape: tuple[int, ...]) -> Any:
        """Return the model whose log q is that of proposals with `row_shape`."""
        if not isinstance(self.config, TheoryConfig):
            return self._model
        lattice = row_shape[1 : 1 + row_shape[0]]
        self._load_compatible_config({"theory.lattice": lattice})
        return adapt_model(self._get_model(lattice), build_plaquette_weights(self.config.theory))

    def _get_model(self, lattice: tuple[int, ...]) -> Any:
        """A user's model is built again and verified for a lattice other than the run's."""
        if not self._factory or lattice == self._factory.lattice:
            return self._model
        weights = self._checkpoint.list_user_weights()
        self._factory.verify_model(lattice)
        self._factory.verify_model(lattice, weights)
        return self._factory.restore_model(lattice, weights)

    def _validate_points(self, rows: np.ndarray) -> np.ndarray:
        """Return `rows` in float64, or raise `ValueError` if they are not points of the space."""
        points = convert_to_real("rows", rows)
        validate_points(self._model.base.space, points.T, "rows")
        return points

    def _validate_links(self, links: np.ndarray) -> np.ndarray:
        """Return `links` in 64 bits, or raise `ValueError` if they are not fields of the group."""
        assert isinstance(self.config, TheoryConfig)
        element_shape = links.shape[2 + links.shape[1] :]
        if len(element_shape) < 2:
            if np.iscomplexobj(links):
                raise ValueError(
                    f"rows of {self.config.theory.group} links must hold real angles, got dtype "
                    f"{links.dtype}; for phases exp(i angle), pass np.angle(rows)"
                )
            return convert_to_real("rows", links)
        for part in (links.real, links.imag):
            convert_to_real("rows", part)
        links = links.astype(complex, copy=False)
        for index, field in enumerate(links):
            distance = compute_distance_from_group(field.reshape(-1, *element_shape))
            if not distance <= GROUP_TOLERANCE:
                raise ValueError(
                    f"rows must hold unitary matrices of determinant 1, and a link of "
                    f"rows[{index}] is {distance:.2g} from SU({element_shape[0]}), above the "
                    f"tolerance of {GROUP_TOLERANCE:g}"
                )
        return links

    def _load_compatible_config(self, overrides: Overrides) -> Config:
        config = load_config(self.config, overrides, type(self.config))
        check_lattice_compatibility(self._checkpoint.architecture, config)
        return config


def _check_shape(actual: tuple[int, ...], expected: Sequence[int | str]) -> None:
    """Raise `ValueError` unless `actual` is `expected`, where a name stands for any length."""

    def matches_axes(axes: Sequence[int | str]) -> bool:
        return len(axes) == len(actual) and all(
            isinstance(axis, str) or axis == length
            for axis, length in zip(axes, actual, strict=True)
        )

    if not matches_axes(expected):
        remedy = "; for one configuration, pass rows[None]" if matches_axes(expected[1:]) else ""
        raise ValueError(
            f"rows must have the shape [{', '.join(map(str, expected))}], got {actual}{remedy}"
        )


def _compute_log_q(flow: Flow | Model, rows: Array) -> Array:
    if isinstance(flow, Flow):
        return flow.log_density(rows.T)
    return flow.compute_log_q(from_stored(flow.group, rows))


def _trace_log_q(flow: Flow | Model, rows: Array) -> Array:
    """Evaluate log q in double precision, inside a trace that may be in 32-bit mode."""
    if jax.config.values["jax_enable_x64"]:
        return _compute_log_q(jax.tree.map(jnp.asarray, flow), rows)

    def compute_in_double_precision(rows: Array) -> Array:
        rows = rows.astype(jnp.promote_types(rows.dtype, jnp.float64))
        return _compute_log_q(jax.tree.map(jnp.asarray, flow), rows).astype(jnp.float32)

    # JAX would otherwise build the backward pass after the 64-bit context has ended.
    @jax.custom_vjp
    def compute_log_q(rows: Array) -> Array:
        with jax.enable_x64(True):
            return compute_in_double_precision(rows)

    def compute_gradient(rows: Array, cotangent: Array) -> tuple[Array]:
        with jax.enable_x64(True):
            return jax.vjp(compute_in_double_precision, rows)[1](cotangent)

    compute_log_q.defvjp(lambda rows: (compute_log_q(rows), rows), compute_gradient)
    return compute_log_q(rows)
