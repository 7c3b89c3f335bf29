"""Adapters that present any pytree as a Flax module, and validate what its methods return."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from gauge import trig
from gauge.groups import Group
from gauge.lattice import Links
from gauge.random_streams import RandomStreams
from lattice_flows.manifolds.conditioner import NetworkParam
from lattice_flows.manifolds.distributions import Distribution, Uniform
from lattice_flows.manifolds.flow import Flow
from lattice_flows.manifolds.quantiles import DerivedTable
from lattice_flows.manifolds.spaces import Space, Torus
from lattice_flows.targets.user_functions import UserFunction


@dataclass(frozen=True, eq=False)
class _Layout:
    """The static part of a user's model. It is compared by identity, as it may be unhashable."""

    factory: UserFunction
    structure: Any
    leaf_getters: tuple[Callable[["UserModel"], Any], ...]


class UserModel(nnx.Module):
    """The arrays of `model`, which `factory` returned, in double precision.

    `weights` are trained and saved. `constants` are the other floating-point arrays. All other
    leaves, such as boolean masks and indices, are static.
    """

    def __init__(self, model: Any, factory: UserFunction, member_names: tuple[str, ...]) -> None:
        leaves, structure = jax.tree.flatten(model)
        if missing_names := [name for name in member_names if not hasattr(model, name)]:
            raise factory.create_input_error(
                f"returned {type(model).__name__}, which has no {missing_names[0]}. Return a Flax "
                f"NNX module or a NamedTuple with {', '.join(member_names)}"
            )
        if leaves and leaves[0] is model:
            raise factory.create_input_error(
                f"returned {type(model).__name__}, which is not a pytree, so its arrays cannot be "
                "trained. Derive it from flax.nnx.Module or typing.NamedTuple"
            )
        self.weights: nnx.List[nnx.Variable] = nnx.List()
        self.constants: nnx.List[nnx.Variable] = nnx.List()
        getters_by_owner: dict[Hashable, Callable[[UserModel], Any]] = {}
        getters = []
        for leaf, (variable_type, owner) in zip(leaves, _classify_leaves(model), strict=True):
            if owner not in getters_by_owner:
                getters_by_owner[owner] = self._store_leaf(leaf, variable_type)
            getters.append(getters_by_owner[owner])
        self._layout = _Layout(factory, structure, tuple(getters))

    def _store_leaf(self, leaf: Any, variable_type: type[nnx.Variable]) -> Callable[[Any], Any]:
        """Store `leaf`, and return its getter, which takes any copy of self."""
        is_weight = variable_type is not DerivedTable
        if not (isinstance(leaf, Array | np.ndarray) and jnp.issubdtype(leaf.dtype, jnp.inexact)):
            return lambda _: leaf
        array = np.asarray(leaf, complex if np.iscomplexobj(leaf) else float)
        # The optimiser handles only real numbers.
        is_split = is_weight and np.iscomplexobj(array)
        name = "weights" if is_weight else "constants"
        index = len(variables := getattr(self, name))
        variables.append(variable_type(np.stack([array.real, array.imag]) if is_split else array))

        def get_leaf(model: UserModel) -> Any:
            value = getattr(model, name)[index].get_value()
            return value[0] + 1j * value[1] if is_split else value

        return get_leaf

    def accepts_weights(self, arrays: list[np.ndarray]) -> bool:
        """Return whether the saved `arrays`, in which a scalar has length 1, fit `weights`."""
        expected = [np.atleast_1d(each.get_value()).shape for each in self.weights]
        return expected == [np.atleast_1d(array).shape for array in arrays]

    def copy_with_weights(self, arrays: list[np.ndarray] | None = None) -> Self:
        """Return a copy, with `arrays` as its weights if they are given."""
        model = nnx.clone(self)
        for variable, array in zip(model.weights, arrays or (), strict=arrays is not None):
            variable.set_value(array.reshape(variable.shape))
        return model

    def unwrap_model(self) -> Any:
        """Return the user's object, with the current arrays."""
        return self._layout.structure.unflatten(get(self) for get in self._layout.leaf_getters)

    @contextlib.contextmanager
    def enter_user_code(self, method_name: str) -> Iterator[Any]:
        """Yield the user's object, and convert its exceptions to `InputError`."""
        translate_exceptions = self._layout.factory.translate_exceptions
        # Matrix products enter a weight, so a GPU must not lower their precision.
        with (
            translate_exceptions(f"failed in {method_name}"),
            jax.default_matmul_precision("highest"),
        ):
            yield self.unwrap_model()

    def _call_method(self, name: str, expected: Any, *arguments: Any) -> Any:
        """Call the user's method `name`, which must return the shapes and dtypes of `expected`."""
        with self.enter_user_code(name) as model:
            result = getattr(model, name)(*arguments)
        if (actual := _describe_arrays(result)) != _describe_arrays(expected):
            raise self._layout.factory.create_input_error(
                f"gives a model whose {name} returned {actual}. Return "
                f"{_describe_arrays(expected)}, with the batch on the last axis"
            )
        return result


class UserLinkModel(UserModel):
    """A user's `Model` of link fields of `group`."""

    def __init__(self, model: Any, factory: UserFunction, group: Group) -> None:
        super().__init__(model, factory, ("sample_links", "compute_log_q"))
        self.group = group

    def sample_links(self, streams: RandomStreams, lattice: tuple[int, ...]) -> tuple[Links, Array]:
        batch_size = len(streams.stream_indices)
        field = jax.eval_shape(lambda: self.group.build_identity((*lattice, batch_size)))
        expected = (field,) * len(lattice), _specify_reals(batch_size)
        links, log_q = self._call_method("sample_links", expected, streams, lattice)
        return tuple(links), log_q

    def compute_log_q(self, links: Links) -> Array:
        return self._call_method("compute_log_q", _specify_reals(links[0].shape[-1]), links)


class UserFlow(UserModel, Flow):
    """A user's density on `space`, with the interface of `Flow`."""

    def __init__(self, model: Any, factory: UserFunction, space: Space) -> None:
        super().__init__(model, factory, ("uniform_count", "transform_uniforms", "log_density"))
        self.space = space
        if isinstance(model, Flow) and model.base.space != space:
            raise factory.create_input_error(
                f"returned a flow on {model.base.space}. Build it on {space}, as in [target]"
            )

    @property
    def base(self) -> Distribution:
        """The distribution from which training tempers the energy."""
        model = self.unwrap_model()
        return model.base if isinstance(model, Flow) else Uniform(self.space)

    @property
    def uniform_count(self) -> int:
        with self.enter_user_code("uniform_count") as model:
            return int(model.uniform_count)

    def transform_uniforms(self, uniforms: Array) -> tuple[Array, Array]:
        batch_shape = uniforms.shape[1:]
        expected = _specify_reals(self.space.size, *batch_shape), _specify_reals(*batch_shape)
        points, log_q = self._call_method("transform_uniforms", expected, uniforms)
        return points % trig.TAU if isinstance(self.space, Torus) else points, log_q

    def log_density(self, points: Array) -> Array:
        return self._call_method("log_density", _specify_reals(*points.shape[1:]), points)


def _classify_leaves(
    node: Any, variable_type: type[nnx.Variable] = nnx.Param
) -> Iterator[tuple[type[nnx.Variable], Hashable]]:
    """Yield the variable type of each leaf of `node`, and a key that tied leaves share.

    A Flax module trains only its `nnx.Param`s, and any other class trains all its arrays.
    """
    if isinstance(node, nnx.Variable):
        types = (each for each in (NetworkParam, nnx.Param) if isinstance(node, each))
        variable_type = next(types, DerivedTable)
        yield from ((variable_type, (id(node), id(leaf))) for leaf in jax.tree.leaves(node))
        return
    for child in jax.tree.leaves(node, is_leaf=lambda each: each is not node):
        if child is node:
            yield variable_type, object()
        elif type(node) in (list, tuple, dict):
            yield from _classify_leaves(child, variable_type)
        else:
            is_module = isinstance(node, nnx.Pytree)
            yield from _classify_leaves(child, DerivedTable if is_module else nnx.Param)


def _specify_reals(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.float64)


def _describe_arrays(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_describe_arrays, value))})"
    if isinstance(value, Array | np.ndarray | jax.ShapeDtypeStruct):
        return f"{value.dtype}{list(value.shape)}"
    return type(value).__name__
