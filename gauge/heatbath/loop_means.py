"""The mean trace of each loop shape of an action, by a pass that leaves the links unchanged."""

import dataclasses
from dataclasses import dataclass

import numpy as np
from jax import Array

from gauge.actions import Action
from gauge.heatbath.algebra import Element, LinkRepresentation
from gauge.heatbath.in_sweep_estimator import compute_loop_contribution
from gauge.heatbath.link_thread import LinkThread, PassKind
from gauge.heatbath.passes import run_thread_pass
from gauge.heatbath.update import LinkUpdate, StapleSums


@dataclass(frozen=True)
class _LoopTraces:
    """Measures Re tr of a link's loops, over their perimeter, for each of `perimeters`."""

    perimeters: tuple[int, ...]

    @property
    def measurement_count(self) -> int:
        return len(self.perimeters)

    def measure_link(
        self, representation: LinkRepresentation, link: Element, staples: StapleSums
    ) -> list[Array]:
        return [
            compute_loop_contribution(representation, link, {each: staples[each]})
            for each in self.perimeters
        ]


def measure_loop_means(action: Action, state: Array, neighbours: Array) -> dict[str, Array]:
    """The mean of Re tr U / N of each loop shape, by name: `[chain]`, in float64."""
    update, lengths = LinkUpdate.from_action(action), action.loop_lengths
    # Half of a loop's links have it on their positive side, so those staples suffice.
    staples = tuple(each._replace(weight=2.0 * (each.side > 0)) for each in update.staples)
    thread = LinkThread(
        dataclasses.replace(update, staples=staples),
        np.dtype(np.float64),
        PassKind.MEASUREMENT,
        _LoopTraces(tuple(2 * (length + 1) for length in lengths.values())),
    )
    _, sums = run_thread_pass(action, thread, state.astype(float), neighbours)
    return {
        name: total / (min(length, 2) * action.plaquette_count * action.group.colour_count)
        for (name, length), total in zip(lengths.items(), sums, strict=True)
    }
