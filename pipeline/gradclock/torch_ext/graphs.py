"""Walking autograd's graph from Python."""

import sys
from typing import Any

from torch import Tensor

_STACK_BYTES_A_NODE = 512  # over twice what was measured


def make_room_to_free(nodes: int) -> None:
    """Let the C stack grow. torch frees a chain of nodes recursively once Python has seen them."""
    if sys.platform == "linux":
        import resource

        now, most = resource.getrlimit(resource.RLIMIT_STACK)
        wanted = nodes * _STACK_BYTES_A_NODE
        if now != resource.RLIM_INFINITY and now < wanted:
            limit = wanted if most == resource.RLIM_INFINITY else min(wanted, most)
            resource.setrlimit(resource.RLIMIT_STACK, (limit, most))


def nodes_behind(*results: Tensor) -> list[Any]:
    """Each node of their graph, once."""
    waiting, seen = [result.grad_fn for result in results], dict[Any, None]()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen[node] = None
            waiting += [parent for parent, _ in node.next_functions]
    make_room_to_free(len(seen))
    return list(seen)
