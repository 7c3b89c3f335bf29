"""The four gauge groups, by name."""

from gauge.groups.abelian import Abelian
from gauge.groups.group import Group
from gauge.groups.unitary import SpecialUnitary

U1 = Abelian("u1", charges=((1,),))
SU2 = SpecialUnitary("su2", charges=((1,), (-1,)))
SU3 = SpecialUnitary("su3", charges=((1, 0), (0, 1), (-1, -1)))
SU3_DIAGONAL = Abelian("su3-diag", charges=SU3.charges)

GROUPS: dict[str, Group] = {group.name: group for group in (U1, SU2, SU3_DIAGONAL, SU3)}

__all__ = ["GROUPS", "SU2", "SU3", "SU3_DIAGONAL", "U1", "Abelian", "Group", "SpecialUnitary"]
