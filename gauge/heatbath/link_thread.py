"""The thread function that updates one link of one chain, on any platform."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gauge.heatbath.algebra import Complex, Element, LinkRepresentation, from_parts
from gauge.heatbath.random_counter import WORDS_PER_CALL, RandomCounter, convert_to_uniform
from gauge.heatbath.staple_weights import PATH_COLUMN_COUNT, StapleWeights, compute_coefficients
from gauge.heatbath.update import LinkUpdate, StapleSums, add_staple_sums
from gauge.thread_functions import Store, load_element


class PassKind(Enum):
    """What a pass does to each link, after any measurement."""

    HEAT_BATH = "heat-bath"
    OVER_RELAXATION = "over-relaxation"
    MEASUREMENT = "measurement"
    """It leaves the link unchanged."""


class LinkEstimator(Protocol):
    """Measurements that a pass sums over its links. It is hashable."""

    @property
    def measurement_count(self) -> int:
        """The number of scalars that `measure_link` returns."""

    def measure_link(
        self, representation: LinkRepresentation, link: Element, staples: StapleSums
    ) -> list[Array]:
        """The measurements of `link`, before its update."""


@dataclass(frozen=True)
class LinkThread:
    """Everything that a kernel's source depends on. Extents, chain counts and β are arguments."""

    update: LinkUpdate
    dtype: np.dtype
    kind: PassKind
    estimator: LinkEstimator | None = None
    weight_column_count: int = 0
    """That of `StapleWeights.table`, or 0 for uniform weights."""

    @property
    def measurement_count(self) -> int:
        return self.estimator.measurement_count if self.estimator else 0

    def list_dtypes(self) -> dict[str, np.dtype]:
        """The dtype of each array of `build_inputs`, of "links" and of any "measurement_sums"."""
        dtypes = {"neighbours": "int32", "sizes": "int32", "links": self.dtype.name}
        if self.kind is PassKind.HEAT_BATH:
            dtypes |= {"couplings": self.dtype.name, "counter": "uint64", "chain_indices": "uint64"}
        if self.estimator:
            dtypes["measurement_sums"] = "float64"
        if self.weight_column_count:
            dtypes["weights"] = "float64"
        if self.weight_column_count == PATH_COLUMN_COUNT:
            dtypes["positions"] = "float64"
        return {name: np.dtype(dtype) for name, dtype in dtypes.items()}

    def build_inputs(
        self,
        state: Array,
        neighbours: Array,
        counter: RandomCounter | None,
        weights: StapleWeights | None,
    ) -> dict[str, Array]:
        """The flat arrays that threads only read. `load_sizes` reads "sizes"."""
        _, link_count, chain_count = state.shape
        sizes = [link_count, neighbours.shape[-1], chain_count, link_count // len(neighbours)]
        inputs = {"neighbours": neighbours.ravel(), "sizes": jnp.array(sizes, np.int32)}
        if counter is not None:
            inputs |= {
                "couplings": counter.coupling.astype(self.dtype),
                "counter": jnp.stack([counter.seed, counter.sweep_index]),
                "chain_indices": counter.chain_indices,
            }
        if weights:
            inputs["weights"] = weights.table.ravel()
            if weights.positions is not None:
                inputs["positions"] = weights.positions.ravel()
        return inputs

    def update_link(
        self,
        arrays: Mapping[str, Array],
        colour: Array,
        site: Array,
        chain: Array,
        list_part_indices: Callable[[Array], list[Array]],
        sum_indices: list[Array],
        loaded_entry_count: int,
    ) -> dict[str, list[Store]]:
        """Update link number `site` of `colour` in `chain`.

        `list_part_indices` locates the parts of a link of this chain in "links", and `sum_indices`
        this thread's "measurement_sums". Of a neighbour, `loaded_entry_count` entries are loaded,
        and any others are computed.
        """

        def load_value(name: str, index: Array | int) -> Array:
            return load_element(arrays[name], index)

        update, representation = self.update, self.update.representation
        _, site_count, chain_count, colour_size = load_sizes(arrays)
        slot_count = sum(len(staple.is_reversed) for staple in update.staples)

        def locate_table_entry(row: Array) -> Array:
            """A table can have more than 2³¹ entries, as for rectangles on 48⁴."""
            return jnp.int64(row) * jnp.int64(site_count) + jnp.int64(site)

        def load_neighbour(plane: int, slot: int) -> Element:
            row = (colour * update.plane_count + plane) * slot_count + slot
            indices = list_part_indices(load_value("neighbours", locate_table_entry(row)))
            parts = [load_value("links", index) for index in indices[: 2 * loaded_entry_count]]
            is_complete = loaded_entry_count == representation.entry_count
            entries = from_parts(parts)
            return entries if is_complete else representation.complete_entries(entries)

        def load_weights(plane: int, staple: int) -> Sequence[Complex]:
            row = (colour * update.plane_count + plane) * len(update.staples) + staple
            columns = [
                load_value("weights", locate_table_entry(row * self.weight_column_count + column))
                for column in range(self.weight_column_count)
            ]
            position_indices = (chain, chain_count + chain) if "positions" in arrays else ()
            positions = [load_value("positions", index) for index in position_indices]
            return compute_coefficients(columns, positions, self.dtype)

        staples = update.sum_staples(
            load_neighbour, load_weights if self.weight_column_count else None
        )
        # Computing dependent entries here would amplify the link's rounding error in every pass.
        link_index, stores = colour * colour_size + site, {}
        part_indices = list_part_indices(link_index)
        link = from_parts([load_value("links", index) for index in part_indices])
        if self.estimator:
            measurements = self.estimator.measure_link(representation, link, staples)
            stores["measurement_sums"] = [
                Store(index, load_value("measurement_sums", index) + measurement)
                for index, measurement in zip(sum_indices, measurements, strict=True)
            ]
        if self.kind is PassKind.MEASUREMENT:
            return stores
        if self.kind is PassKind.HEAT_BATH:
            counter = RandomCounter(
                load_value("couplings", chain),
                load_value("counter", 0),
                load_value("counter", 1),
                load_value("chain_indices", chain),
            )
            uniforms = [
                convert_to_uniform(word, self.dtype)
                for call in range(-(-update.uniform_count // WORDS_PER_CALL))
                for word in counter.generate_words(link_index, jnp.int32(call))
            ]
            link = update.apply_heatbath(link, add_staple_sums(staples), counter.coupling, uniforms)
        else:
            link = update.apply_over_relaxation(link, add_staple_sums(staples))
        return stores | {"links": list(map(Store, part_indices, jax.tree.leaves(link)))}


def load_sizes(arrays: Mapping[str, Array]) -> list[Array]:
    """The numbers of links, of updated links per colour, of chains, and of all links per colour."""
    return [load_element(arrays["sizes"], index) for index in range(4)]
