"""The interface between flows on link fields and the samplers."""

from typing import Protocol

from jax import Array

from gauge.groups import Group
from gauge.lattice import Links
from gauge.random_streams import RandomStreams


class Model(Protocol):
    """A density q on link fields of `group`, with respect to the Haar measure."""

    @property
    def group(self) -> Group:
        """The gauge group of the links."""

    def sample_links(self, streams: RandomStreams, lattice: tuple[int, ...]) -> tuple[Links, Array]:
        """Return one field on `lattice` per stream, and its log q `[configuration]`."""

    def compute_log_q(self, links: Links) -> Array:
        """Return log q `[configuration]` of arbitrary `links`."""
