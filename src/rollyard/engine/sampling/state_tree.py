"""A radix tree of token sequences, whose nodes keep a model's state.

A recurrent state cannot be cut back to an earlier token, as keys and values can. So a sequence can go on only from a
node that has a state, and the tree has nodes only where one is likely to be wanted.
"""

from collections import OrderedDict
from collections.abc import Collection
from dataclasses import dataclass, field

from rollyard.base.prefixes import common_prefix_length
from rollyard.engine.model.stock_cache import Row


@dataclass(eq=False)
class Node:
    """A prefix. It stays in the tree while it has a state, a reader, or several children."""

    parent: "Node | None"
    edge: list[int]
    """The tokens that follow the parent's."""
    length: int
    children: dict[int, "Node"] = field(default_factory=dict)
    """By the first token of their edges."""
    state: Row | None = None
    readers: int = 0
    """The number of sequences that are waiting for its state."""
    is_intermediate: bool = False
    """Whether its state is at the end of a chunk of a prompt or a reply, so that a later state can replace it."""


class StateTree:
    """The prefixes whose states are kept or wanted. The least recently used state is evicted first."""

    def __init__(self) -> None:
        self.root = Node(None, [], 0)
        self.nbytes = 0
        self._sizes: OrderedDict[Node, int] = OrderedDict()
        """The bytes of each node's state, least recently used first."""

    def insert(self, tokens: list[int]) -> Node:
        """The node of these tokens, which is made if there is none. The caller gives it a state or a reader."""
        node = self.root
        while node.length < len(tokens):
            child = node.children.get(tokens[node.length])
            if child is None:
                child = Node(node, tokens[node.length :], len(tokens))
                node.children[child.edge[0]] = child
            segment = tokens[node.length : child.length]
            if segment != child.edge:
                child = self.ancestor(child, node.length + common_prefix_length(segment, child.edge))
            node = child
        return node

    def ancestor(self, node: Node, length: int) -> Node:
        """The node of the first `length` tokens of a node's, which is made if there is none."""
        while node.parent and node.parent.length >= length:
            node = node.parent
        parent = node.parent
        if parent is None or node.length == length:
            return node
        count = length - parent.length
        middle = Node(parent, node.edge[:count], length, {node.edge[count]: node})
        parent.children[middle.edge[0]] = middle
        node.parent = middle
        node.edge = node.edge[count:]
        return middle

    def last_state_and_next(self, node: Node) -> tuple[Node, Node]:
        """On the path to a node: the last node with a state, or else the root, and the node after that one.

        If the given node has a state, it is returned as both. The state counts as recently used.
        """
        following = node
        while node.parent and not node.state:
            following = node
            node = node.parent
        if node.state:
            self._sizes.move_to_end(node)
        return node, following

    def keep(self, node: Node, state: Row, nbytes: int, *, is_intermediate: bool) -> None:
        """Give a state to a node that has none.

        Of consecutive intermediate states, only the last two stay. One would not do: the last may lie past a stop
        string, at which its reply is cut.
        """
        node.state = state
        node.is_intermediate = is_intermediate
        self._sizes[node] = nbytes
        self.nbytes += nbytes
        parent = node.parent
        grandparent = parent.parent if parent and parent.is_intermediate else None
        if is_intermediate and grandparent and grandparent.is_intermediate and len(grandparent.children) == 1:
            self._drop_state(grandparent)

    def release(self, node: Node) -> None:
        """Count one reader fewer."""
        node.readers -= 1
        self._remove_if_unused(node)

    def evict(self, max_bytes: int, in_use: Collection[Node]) -> None:
        """Drop states until the rest fit, or are all in use."""
        while self.nbytes > max_bytes:
            oldest = next((node for node in self._sizes if node not in in_use), None)
            if oldest is None:
                return
            self._drop_state(oldest)

    def _drop_state(self, node: Node) -> None:
        self.nbytes -= self._sizes.pop(node)
        node.state = None
        node.is_intermediate = False
        self._remove_if_unused(node)

    def _remove_if_unused(self, node: Node) -> None:
        parent = node.parent
        if parent is None or node.state or node.readers or len(node.children) > 1:
            return
        if node.children:
            [child] = node.children.values()
            child.parent = parent
            child.edge = node.edge + child.edge
            parent.children[child.edge[0]] = child
        else:
            del parent.children[node.edge[0]]
            self._remove_if_unused(parent)
