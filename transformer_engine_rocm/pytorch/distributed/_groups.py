"""Process groups, from the forms in which callers name them."""

from typing import Any, NamedTuple

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ..._base.checks import check_option
from ._collectives import Group

COMM_TYPES = ("p2p", "all_gather", "a2a", "a2a+p2p")


def _is_mesh(value: object) -> bool:
    return dist.is_available() and isinstance(value, DeviceMesh)


def resolve_group(name: str, value: Any) -> Group:
    if _is_mesh(value):
        if value.ndim != 1:
            raise ValueError(f"{name} is a DeviceMesh of {value.ndim} dimensions; expected one")
        value = value.get_group()
    if not (dist.is_available() and isinstance(value, dist.ProcessGroup)):
        raise TypeError(
            f"{name} is {value!r}; expected a ProcessGroup or a DeviceMesh that holds this rank"
        )
    return value


class ContextGroups(NamedTuple):
    """The groups that share a sequence, as one or as [all-to-all, ring], and this rank's place."""

    groups: tuple[Group, ...]
    size: int
    rank: int


def resolve_context_groups(cp_group: Any) -> ContextGroups:
    if _is_mesh(cp_group) and cp_group.ndim == 2:
        # The last dimension holds neighbouring ranks, whose fast links suit the all-to-all.
        cp_group = cp_group.get_all_groups()[::-1]
    members = cp_group if isinstance(cp_group, list | tuple) else [cp_group]
    groups = tuple(resolve_group("cp_group", member) for member in members)
    if len(groups) not in (1, 2):
        raise ValueError(f"cp_group has {len(groups)} groups; expected one, or [all-to-all, ring]")
    if len(groups) == 2:
        inner, outer = (set(dist.get_process_group_ranks(group)) for group in groups)
        if len(inner & outer) != 1:
            raise ValueError(
                f"cp_group has groups of the ranks {sorted(inner)} and {sorted(outer)}; "
                "expected them to share only this rank"
            )
    size, rank = 1, 0
    for group in groups:
        size, rank = size * group.size(), rank + size * group.rank()
    return ContextGroups(groups, size, rank)


def check_comm_type(cp_comm_type: str, context: ContextGroups) -> None:
    check_option("cp_comm_type", cp_comm_type, COMM_TYPES)
    if (cp_comm_type == "a2a+p2p") != (len(context.groups) == 2):
        raise ValueError(
            f"cp_comm_type is {cp_comm_type!r} with {len(context.groups)} group(s) in cp_group; "
            "expected two, or a 2-D DeviceMesh, for 'a2a+p2p', and one for the other types"
        )
