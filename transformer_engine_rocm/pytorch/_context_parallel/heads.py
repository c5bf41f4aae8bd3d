"""What changes in an attention call when a rank has only a share of the heads."""

from torch import Tensor

from ..._attention import Problem, default_slopes
from ..distributed._collectives import Group, own_part


def share_of_slopes(problem: Problem, heads: int, group: Group) -> Tensor | None:
    """This rank's ALiBi slopes, of those for all `heads`: the problem's, or the default ones."""
    if problem.bias_type != "alibi":
        return None
    slopes = problem.alibi_slopes
    return own_part(default_slopes(heads, problem.q.device) if slopes is None else slopes, group, 1)
