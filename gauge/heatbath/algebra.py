"""Group elements and their sums as tuples of separate real arrays, which a GPU keeps in registers.

A link is updated within each of its group's U(1) or SU(2) subgroups in turn. Elements of those
use `PhaseRepresentation` and `QuaternionRepresentation`.
"""

from abc import ABC, abstractmethod
from functools import reduce
from itertools import combinations
from operator import add
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gauge import trig
from gauge.groups import SU2, SU3, SU3_DIAGONAL, U1, Group, matrices


class Complex(NamedTuple):
    """A complex number as two real arrays."""

    real: Array
    imag: Array

    def __add__(self, other: Any) -> "Complex":
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: "Complex") -> "Complex":
        return Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: Any) -> "Complex":
        return Complex(
            self.real * other.real - self.imag * other.imag,
            self.real * other.imag + self.imag * other.real,
        )

    def conj(self) -> "Complex":
        return Complex(self.real, -self.imag)


Element = tuple[Complex, ...]


def from_parts(parts: list[Array]) -> Element:
    """The element whose entries have these real and imaginary `parts`, interleaved."""
    return tuple(map(Complex, parts[::2], parts[1::2]))


def scale_element(element: Element, factor: Array | float) -> Element:
    """`element` times a real `factor`."""
    return jax.tree.map(lambda part: factor * part, element)


def compute_squared_norm(element: Element) -> Array:
    """Σ |entry|² over the entries of `element`."""
    return reduce(add, (part * part for part in jax.tree.leaves(element)))


def _normalise_element(element: Element) -> Element:
    return scale_element(element, 1 / jnp.sqrt(compute_squared_norm(element)))


class LinkRepresentation(ABC):
    """The arithmetic of one group's links and staple sums, as `entry_count` complex entries."""

    entry_count: int
    casimir: float
    """Minus the Laplacian's eigenvalue on the entries, in the units of `project_to_subgroup`."""
    subgroups: tuple[tuple[int, int], ...] = ((0, 1),)

    @property
    def independent_entry_count(self) -> int:
        """The number of leading entries that determine a group element."""
        return self.entry_count

    def complete_entries(self, independent_entries: Element) -> Element:
        """The group element with these leading entries."""
        return independent_entries

    @abstractmethod
    def multiply_elements(self, left: Element, right: Element) -> Element:
        """The product `left` · `right`."""

    @abstractmethod
    def compute_adjoint(self, element: Element) -> Element:
        """The conjugate transpose."""

    @abstractmethod
    def project_to_subgroup(
        self, link: Element, staples: Element, subgroup: tuple[int, int]
    ) -> Element:
        """v such that Re tr(r · link · staples) is the first entry of Re(r v), plus a constant."""

    def apply_subgroup_element(
        self, link: Element, rotation: Element, subgroup: tuple[int, int]
    ) -> Element:
        """r · `link`, with r = `rotation` embedded in `subgroup`."""
        return self.multiply_elements(rotation, link)

    def project_to_group(self, link: Element) -> Element:
        """Reunitarise `link`, which rounding moves off the group."""
        return _normalise_element(link)

    @abstractmethod
    def from_group(self, element: Array) -> Array:
        """The complex entries `[entry, ...]` of `element`, which is in the layout of `Group`."""

    @abstractmethod
    def to_group(self, entries: Array) -> Array:
        """The inverse of `from_group`."""


class PhaseRepresentation(LinkRepresentation):
    """U(1), as one complex number."""

    entry_count = 1
    casimir = 1.0

    def multiply_elements(self, left: Element, right: Element) -> Element:
        return tuple(a * b for a, b in zip(left, right, strict=True))

    def compute_adjoint(self, element: Element) -> Element:
        return tuple(entry.conj() for entry in element)

    def project_to_subgroup(
        self, link: Element, staples: Element, subgroup: tuple[int, int]
    ) -> Element:
        return self.multiply_elements(link, staples)

    def from_group(self, element: Array) -> Array:
        return trig.cis(element)

    def to_group(self, entries: Array) -> Array:
        return jnp.angle(entries[:2])


class DiagonalRepresentation(PhaseRepresentation):
    """Diagonal SU(3), as its three diagonal entries."""

    entry_count = 3
    casimir = 4 / 3
    subgroups = tuple(combinations(range(3), 2))
    independent_entry_count = 2

    def complete_entries(self, independent_entries: Element) -> Element:
        first, second = independent_entries
        return first, second, (first * second).conj()

    def project_to_subgroup(
        self, link: Element, staples: Element, subgroup: tuple[int, int]
    ) -> Element:
        first, second = (link[k] * staples[k] for k in subgroup)
        return (first + second.conj(),)

    def apply_subgroup_element(
        self, link: Element, rotation: Element, subgroup: tuple[int, int]
    ) -> Element:
        factors = dict(zip(subgroup, (rotation[0], rotation[0].conj()), strict=True))
        return tuple(factors[k] * entry if k in factors else entry for k, entry in enumerate(link))

    def project_to_group(self, link: Element) -> Element:
        return self.complete_entries(_normalise_element(link[:1]) + _normalise_element(link[1:2]))

    def from_group(self, element: Array) -> Array:
        return trig.cis(jnp.stack(SU3_DIAGONAL.compute_eigenphases(element)))


class QuaternionRepresentation(LinkRepresentation):
    """The first row of a multiple of an SU(2) matrix."""

    entry_count = 2
    casimir = 3.0

    def multiply_elements(self, left: Element, right: Element) -> Element:
        (a, b), (c, d) = left, right
        return a * c - b * d.conj(), a * d + b * c.conj()

    def compute_adjoint(self, element: Element) -> Element:
        return element[0].conj(), Complex(-element[1].real, -element[1].imag)

    def project_to_subgroup(
        self, link: Element, staples: Element, subgroup: tuple[int, int]
    ) -> Element:
        return scale_element(self.multiply_elements(link, staples), 2)

    def from_group(self, element: Array) -> Array:
        return element[0]

    def to_group(self, entries: Array) -> Array:
        return matrices.build_su2_matrix(entries[0], -jnp.conj(entries[1]))


class MatrixRepresentation(LinkRepresentation):
    """SU(3), as nine entries in row-major order."""

    entry_count = 9
    casimir = 16 / 3
    subgroups = DiagonalRepresentation.subgroups
    independent_entry_count = 6

    def complete_entries(self, independent_entries: Element) -> Element:
        first, second = independent_entries[:3], independent_entries[3:]
        third = (first[k - 2] * second[k - 1] - first[k - 1] * second[k - 2] for k in range(3))
        return *first, *second, *(entry.conj() for entry in third)

    def multiply_elements(self, left: Element, right: Element) -> Element:
        return tuple(
            _compute_dot_product(left[3 * i : 3 * i + 3], right[j::3])
            for i in range(3)
            for j in range(3)
        )

    def compute_adjoint(self, element: Element) -> Element:
        return tuple(entry.conj() for j in range(3) for entry in element[j::3])

    def project_to_subgroup(
        self, link: Element, staples: Element, subgroup: tuple[int, int]
    ) -> Element:
        (a, b), (c, d) = (
            [_compute_dot_product(link[3 * i : 3 * i + 3], staples[j::3]) for j in subgroup]
            for i in subgroup
        )
        return a + d.conj(), b - c.conj()

    def apply_subgroup_element(
        self, link: Element, rotation: Element, subgroup: tuple[int, int]
    ) -> Element:
        (p, q), entries = rotation, list(link)
        for column in range(3):
            i, j = (3 * row + column for row in subgroup)
            entries[i] = p * link[i] + q * link[j]
            entries[j] = p.conj() * link[j] - q.conj() * link[i]
        return tuple(entries)

    def project_to_group(self, link: Element) -> Element:
        first = _normalise_element(link[:3])
        overlap = _compute_dot_product(tuple(entry.conj() for entry in first), link[3:6])
        second = _normalise_element(
            tuple(b - overlap * a for a, b in zip(first, link[3:6], strict=True))
        )
        return self.complete_entries(first + second)

    def from_group(self, element: Array) -> Array:
        return element.reshape(9, *element.shape[2:])

    def to_group(self, entries: Array) -> Array:
        return entries.reshape(3, 3, *entries.shape[1:])


class StackedMatrixRepresentation(MatrixRepresentation):
    """For products only: one entry `[3, 3, lane]`, so that each is two kernels, not eighteen."""

    def multiply_elements(self, left: Element, right: Element) -> Element:
        (a,), (b,) = left, right
        terms = (
            Complex(a.real[:, k, None], a.imag[:, k, None]) * Complex(b.real[k], b.imag[k])
            for k in range(3)
        )
        return (reduce(add, terms),)

    def compute_adjoint(self, element: Element) -> Element:
        return (Complex(*(part.swapaxes(0, 1) for part in element[0])).conj(),)


def _compute_dot_product(left: Element, right: Element) -> Complex:
    """Σ left × right, as one chain of fused multiply-adds for each part."""
    real, imag = left[0] * right[0]
    for a, b in zip(left[1:], right[1:], strict=True):
        real = real + a.real * b.real - a.imag * b.imag
        imag = imag + a.real * b.imag + a.imag * b.real
    return Complex(real, imag)


LINK_REPRESENTATIONS: dict[Group, LinkRepresentation] = {
    U1: PhaseRepresentation(),
    SU3_DIAGONAL: DiagonalRepresentation(),
    SU2: QuaternionRepresentation(),
    SU3: MatrixRepresentation(),
}
