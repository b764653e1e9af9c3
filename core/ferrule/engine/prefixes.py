"""Keeps what sequences have computed, for later ones that start with the same tokens,
under the same conditions.

It is a tree with a node for each full page. A node holds that page of the layers that see
everything. What cannot be cut back to any length, a recurrent state or a window, is kept only at a
few nodes, as a checkpoint. A drafter's cache is kept in step with its target's.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from ferrule.engine.cache import PAGE_SIZE
from ferrule.engine.paged import PagedCache, Tokens, first_seen
from ferrule.engine.pages import GONE, Pages

_TAIL = PAGE_SIZE + 16
"""Checkpoints go at the ends of pages this near to a sequence's end. The next turn of a chat often
differs in the last few tokens, where the template had opened the reply."""
_PASSING = 2
"""How many a sequence keeps of those in its reply."""
_CHECKPOINTS = 2 + _PASSING + 2
"""Room for those of a prompt, of its reply, and of places where prompts part."""

Held = dict[Pages, list[int]]
_Key = tuple[Hashable, ...]


@dataclass(eq=False)
class _Node:
    parent: _Node | None = None
    key: _Key = ()
    length: int = 0
    pages: Held = field(default_factory=dict)
    checkpoint: Held = field(default_factory=dict)
    children: dict[_Key, _Node] = field(default_factory=dict)
    users: int = 0


@dataclass(eq=False)
class Lease:
    """A sequence's place in the tree. Nothing on the way to it is evicted."""

    sequences: Sequence[Tokens]
    """Its part of each cache."""
    node: _Node
    prompt: int
    fork: int = 0
    """How far an earlier sequence had the same tokens."""
    passing: list[_Node] = field(default_factory=list)


class PrefixCache:
    def __init__(self, caches: Sequence[PagedCache], limit: bool | int, lookahead: int = 0) -> None:
        """`limit` is in bytes, or True for what the contexts of a fit take. A position's keys may
        depend on the `lookahead` tokens after it."""
        self._caches = caches
        self._lookahead = lookahead
        self._root = _Node()
        self._clock = itertools.count()
        self._idle: dict[_Node, int] = {}
        """With when each was last used, the oldest first. A node comes after its children."""
        self._checkpoints: dict[_Node, int] = {}
        self._owners = {pages: at for at, cache in enumerate(caches) for pages in cache.pages}
        self._partial = [pages for pages in self._owners if pages.window or pages.recurrent]
        self._whole = [pages for pages in self._owners if pages not in self._partial]
        self.nbytes = 0
        self.limit = sum(map(self._usual_bytes, self._owners)) if limit is True else int(limit)
        for pages in self._owners if limit else ():
            if pages in self._partial:
                pages.planned += self.limit // pages.nbytes
            elif limit is not True:
                pages.planned = max(pages.planned, self.limit // pages.nbytes)
            pages.evict = self._evict_for

    def recall(self, sequences: Sequence[Tokens], most: int) -> Lease:
        """Gives empty sequences all that is kept of their first `most` tokens."""
        ids = sequences[0].ids
        path = self._path(sequences[0], most)
        fork = path[-1].length
        while self._partial and len(path) > 1 and not path[-1].checkpoint:
            path.pop()
        for node in path[1:]:
            self._pin(node)
        node = path[-1]
        held = {pages: [step.pages[pages][0] for step in path[1:]] for pages in self._whole}
        for pages, kept in (held | node.checkpoint).items():
            pages.share(kept)
            sequence = sequences[self._owners[pages]]
            if pages.recurrent:
                sequence.states[node.length] = kept[0]
            else:
                sequence.pages[pages] = [GONE] * first_seen(pages, node.length) + kept
        for sequence in sequences:
            sequence.cached = node.length
        if node.checkpoint:
            self._refresh(node)
        return Lease(sequences, node, len(ids), fork)

    def marks(self, lease: Lease, start: int, stop: int) -> list[int]:
        """The lengths in a step at which it would keep a checkpoint: at most three."""
        if not (self.limit and self._partial):
            return []
        first = max(start + 1, len(lease.sequences[0].ids) - _TAIL)
        marks = {*range(first + -first % PAGE_SIZE, stop + 1, PAGE_SIZE)}
        return sorted(marks | {lease.fork} if start < lease.fork <= stop else marks)[:3]

    def keep(self, lease: Lease, marks: Sequence[int]) -> None:
        """Adds the sequence's new pages, as far as they fit, with checkpoints at `marks`."""
        ids = lease.sequences[0].ids
        length = min(len(ids) - self._lookahead, *(each.cached for each in lease.sequences))
        while lease.node.length + PAGE_SIZE <= length and self._extend(lease):
            if lease.node.length in marks:
                self._checkpoint(lease)

    def leave(self, lease: Lease) -> None:
        node, lease.node = lease.node, self._root
        while node.parent:
            node.users -= 1
            if not node.users:
                self._idle[node] = next(self._clock)
            node = node.parent

    def cost(self, length: int) -> int:
        """The bytes that it takes to keep a sequence of whole pages."""
        return sum(
            pages.nbytes
            * (1 if pages.recurrent else length // PAGE_SIZE - first_seen(pages, length))
            for pages in (self._owners if length else ())
        )

    def clear(self) -> None:
        """Of all that no sequence is using."""
        while self._evict(self._checkpoints, self._idle):
            pass

    def forget(self, sequence: Tokens) -> None:
        """Drops what is kept of these tokens, back to where others branch off or are in use."""
        for node in reversed(self._path(sequence, len(sequence.ids))):
            if node.children or node not in self._idle:
                break
            self._drop(node)

    def _path(self, sequence: Tokens, most: int) -> list[_Node]:
        path = [self._root]
        while path[-1].length + PAGE_SIZE <= most and (
            child := path[-1].children.get(self._key(sequence, path[-1]))
        ):
            path.append(child)
        return path

    def _usual_bytes(self, pages: Pages) -> int:
        if pages not in self._partial:
            return pages.fitted * pages.nbytes
        layout = self._caches[self._owners[pages]].layout
        each = min(-(-pages.window // PAGE_SIZE), layout.pages_per_sequence) or 1
        return _CHECKPOINTS * layout.sequences * each * pages.nbytes

    def _key(self, sequence: Tokens, parent: _Node) -> _Key:
        start, stop = parent.length, parent.length + PAGE_SIZE + self._lookahead
        return *sequence.ids[start:stop], *sequence.conditions.within(start, stop)

    def _pin(self, node: _Node) -> None:
        self._idle.pop(node, None)
        node.users += 1

    def _extend(self, lease: Lease) -> bool:
        parent, key = lease.node, self._key(lease.sequences[0], lease.node)
        if key not in parent.children:
            at = parent.length // PAGE_SIZE
            held = {p: lease.sequences[self._owners[p]].pages[p][at : at + 1] for p in self._whole}
            # Its newest checkpoint is worth more than pages that would have none after them.
            if not self._hold(held, spared=lease.passing[-1:]):
                return False
            parent.children[key] = _Node(parent, key, parent.length + PAGE_SIZE, held)
        self._pin(parent.children[key])
        lease.node = parent.children[key]
        return True

    def _checkpoint(self, lease: Lease) -> None:
        node, held = lease.node, {}
        for pages in self._partial:
            sequence, stop = lease.sequences[self._owners[pages]], node.length
            if pages.recurrent:
                held[pages] = [sequence.states.get(stop, GONE)]
            else:
                held[pages] = sequence.pages[pages][first_seen(pages, stop) : stop // PAGE_SIZE]
        if any(GONE in kept for kept in held.values()):
            return
        if not node.checkpoint:
            replies = [old for old in lease.passing if old.length > lease.prompt]
            for old in replies[: 1 - _PASSING]:
                lease.passing.remove(old)
                self._drop_checkpoint(old)
            if not self._hold(held):
                return
            node.checkpoint = held
            lease.passing.append(node)
        self._refresh(node)

    def _refresh(self, node: _Node) -> None:
        self._checkpoints.pop(node, None)
        self._checkpoints[node] = next(self._clock)

    def _hold(self, held: Held, spared: Sequence[_Node] = ()) -> bool:
        if (nbytes := _nbytes(held)) > self.limit or not self.limit:
            return False
        while self.nbytes + nbytes > self.limit:
            if not self._evict(self._checkpoints, self._idle, spared):
                return False
        for pages, kept in held.items():
            pages.share(kept)
        self.nbytes += nbytes
        return True

    def _evict_for(self, pages: Pages) -> bool:
        return (
            self._evict(self._checkpoints, {})
            if pages in self._partial
            else self._evict({}, self._idle)
        )

    def _evict(
        self, checkpoints: dict[_Node, int], nodes: dict[_Node, int], spared: Sequence[_Node] = ()
    ) -> bool:
        """Drops the oldest of them all, if there is any."""
        marked = next((node for node in checkpoints if node not in spared), None)
        leaf = next(iter(nodes), None)
        if marked and (not leaf or checkpoints[marked] < nodes[leaf]):
            self._drop_checkpoint(marked)
        elif leaf:
            self._drop(leaf)
        return bool(marked or leaf)

    def _drop(self, leaf: _Node) -> None:
        assert leaf.parent
        leaf.parent.children.pop(leaf.key, None)
        del self._idle[leaf]
        self._drop_checkpoint(leaf)
        self._let_go(leaf.pages)

    def _drop_checkpoint(self, node: _Node) -> None:
        held, node.checkpoint = node.checkpoint, {}
        self._checkpoints.pop(node, None)
        self._let_go(held)

    def _let_go(self, held: Held) -> None:
        self.nbytes -= _nbytes(held)
        for pages, kept in held.items():
            pages.release(kept)


def _nbytes(held: Held) -> int:
    return sum(pages.nbytes * len(kept) for pages, kept in held.items())
