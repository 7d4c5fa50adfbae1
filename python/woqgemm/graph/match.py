"""What is known of a linear once it is found."""

from dataclasses import dataclass, field

from torch.fx import Node

from woqgemm.graph.dequantization import Operand
from woqgemm.graph.job import Job


@dataclass
class Linear:
    """One linear that we can run. Its result takes the place of `node`."""

    node: Node
    name: str
    position: int
    x: Node
    n: int
    job: Job  # with no layers yet
    operands: dict[str, Node | Operand]
    # Later multiplications and additions that `operands` now covers, each with its other input.
    absorbed: list[tuple[Node, Node]] = field(default_factory=list)
    addend: Node | None = None  # addmm's first operand, where it is no bias
    can_have_siblings: bool = True
