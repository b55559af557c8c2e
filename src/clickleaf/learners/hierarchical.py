"""Hierarchical softmax: classes at the leaves of a binary tree, with a logistic model at each node."""

import heapq
from functools import cached_property
from typing import NamedTuple, Self

import msgspec
import numpy as np

from clickleaf.learners.base import Examples, LearnerSpec, check_table
from clickleaf.learners.class_tree import build_tree
from clickleaf.learners.linear import adagrad_rate, entries, observed_rate, place
from clickleaf.learners.many_classes import ClassLearner, class_weights
from clickleaf.runtime.arrays import F32, F64, I32, I64, require, signed
from clickleaf.runtime.intrinsics import prefetch
from clickleaf.runtime.jit import kernel


class _Tree(NamedTuple):
    children: I32
    prior_logits: F32
    above: I64
    """For each node, then each class: twice its parent, plus 1 if it is the second child. -1 for the root."""


class HierarchicalSoftmax(ClassLearner, tag="hierarchical-softmax"):
    """An input's weight at a node is at its hash plus the node's number, so the top levels share cache lines."""

    table: F32
    children: I32
    prior_logits: F32
    """The log odds of each node's second child, from the classes' counts."""

    @classmethod
    def create(cls, spec: LearnerSpec) -> Self:
        counts = spec.class_counts
        children = build_tree(counts, spec.sample)
        mass = np.concatenate([np.zeros(len(children)), (counts + 0.5)[::-1]])  # so that mass[~c] is class c's
        for node in reversed(range(len(children))):
            mass[node] = mass[children[node, 0]] + mass[children[node, 1]]
        priors = np.log(mass[children[:, 1]] / mass[children[:, 0]]).astype(np.float32)
        return cls(spec.rates(0.3), class_weights(spec, (2,)), children, priors)

    @property
    def classes(self) -> int:
        return len(self.children) + 1

    @cached_property
    def _tree(self) -> _Tree:
        flat = self.children.ravel()
        above = np.full(2 * self.classes - 1, -1)
        above[np.where(flat < 0, len(self.children) + ~flat, flat)] = np.arange(len(flat))
        return _Tree(self.children, self.prior_logits, above)

    def learn(self, examples: Examples, start: int, stop: int) -> None:
        _learn(self.table, self._tree, self.rates, examples, start, stop)

    def fill_probabilities(self, examples: Examples, out: F64) -> None:
        _fill(self.table, self._tree, examples, out)

    def likelihoods(self, examples: Examples) -> F64:
        out = np.ones(examples.rows)
        _follow(self.table, self._tree, examples, out)
        return out

    def top(self, examples: Examples, k: int) -> tuple[I64, F64]:
        classes, probabilities = np.zeros((examples.rows, k), np.int64), np.zeros((examples.rows, k))
        _search(self.table, self._tree, examples, classes, probabilities)
        return classes, probabilities

    def snapshot(self) -> Self:
        return msgspec.structs.replace(self, table=self.table[:, :1].copy())

    def check(self, fields: int, dense: int, learns: bool) -> None:
        super().check(fields, dense, learns)
        check_table(self.table, 2 if learns else 1)
        nodes = len(self.children)
        require(self.children.shape == (nodes, 2) and self.prior_logits.shape == (nodes,) and nodes, "class tree")
        require(
            np.array_equal(np.sort(self.children.ravel()), np.delete(np.arange(-nodes - 1, nodes), nodes + 1)),
            "class tree",
        )
        require(((self.children < 0) | (self.children > np.arange(nodes)[:, None])).all(), "class tree")


@kernel()
def _place(table: F32, tree: _Tree, hashed: np.uint32, node: int) -> np.uint64:
    """Neighbouring hashes, such as those of a number's bins, must lie a whole tree of nodes apart."""
    return place(table, np.uint32(signed(hashed) * (len(tree.children) | 1) + node))


@kernel()
def _second_child_chance(table: F32, tree: _Tree, examples: Examples, row: int, node: int) -> float:
    logit = tree.prior_logits[node]
    for entry in entries(examples, row):
        logit += table[_place(table, tree, examples.hashes[entry], node), 0] * examples.values[entry]
    return observed_rate(logit, 1.0, 1.0)


@kernel()
def _last_step(tree: _Tree, examples: Examples, row: int) -> int:
    return int(tree.above[len(tree.children) + int(examples.clicks[row])])


@kernel()
def _learn(table: F32, tree: _Tree, rates: F32, examples: Examples, start: int, stop: int) -> None:
    for row in range(start, stop):
        ahead = _last_step(tree, examples, row + 1) if row + 1 < stop else -1
        step = _last_step(tree, examples, row)
        while step >= 0:
            if ahead >= 0:
                for entry in entries(examples, row + 1):
                    prefetch(table, 2 * signed(_place(table, tree, examples.hashes[entry], ahead // 2)))
                ahead = tree.above[ahead // 2]
            node = step // 2
            slope = np.float32(
                (_second_child_chance(table, tree, examples, row, node) - step % 2) * examples.trials[row]
            )
            for entry in entries(examples, row):
                at, change = (_place(table, tree, examples.hashes[entry], node), slope * examples.values[entry])
                squares = table[at, 1] = table[at, 1] + change * change
                table[at, 0] -= adagrad_rate(rates[examples.fields[entry]], squares) * change
            step = tree.above[node]


@kernel()
def _follow(table: F32, tree: _Tree, examples: Examples, out: F64) -> None:
    for row in range(len(out)):
        step = _last_step(tree, examples, row)
        while step >= 0:
            chance = _second_child_chance(table, tree, examples, row, step // 2)
            out[row] *= chance if step % 2 else 1 - chance
            step = tree.above[step // 2]


@kernel(allocates=True)
def _fill(table: F32, tree: _Tree, examples: Examples, out: F64) -> None:
    reach = np.ones(len(tree.children))
    for row in range(len(out)):
        for node in range(len(reach)):
            chance = _second_child_chance(table, tree, examples, row, node)
            for side in range(2):
                child, p = tree.children[node, side], reach[node] * (chance if side else 1 - chance)
                if child < 0:
                    out[row, ~child] = p
                else:
                    reach[child] = p


@kernel(allocates=True)
def _search(table: F32, tree: _Tree, examples: Examples, classes: I64, probabilities: F64) -> None:
    """Best first. A branch is never likelier than its parent, so classes come off the heap in their true order."""
    for row in range(len(classes)):
        heap, found = [(-1.0, 0)], 0
        while found < classes.shape[1] and heap:
            negative_p, node = heapq.heappop(heap)
            if node < 0:
                classes[row, found], probabilities[row, found] = ~node, -negative_p
                found += 1
            else:
                chance = _second_child_chance(table, tree, examples, row, node)
                heapq.heappush(heap, (negative_p * (1 - chance), signed(tree.children[node, 0])))
                heapq.heappush(heap, (negative_p * chance, signed(tree.children[node, 1])))
