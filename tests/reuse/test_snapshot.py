"""The snapshot against pickle, on random graphs with random edits."""

import collections
import contextlib
import gc
import os
import pickle
import random
import types
import weakref

import numpy as np
import pytest

from fastloader import _core
from fastloader.reuse.snapshot import Scope, Spot, Uncomparable
from fastloader.reuse.walk import take_snapshot

ROUNDS = int(os.environ.get("FASTLOADER_TEST_ROUNDS", "1"))
SCOPE = Scope(1.0)
LEAVES = [None, 0, 1, 1.0, -0.0, 0.0, True, "a", b"a", 10**30, (1, "a"), (1.0, "a"), ()]


class Slotted:
    __slots__ = ("a", "b")


KINDS = [list, dict, collections.OrderedDict, collections.deque, types.SimpleNamespace, Slotted]


def put(rng, holder, value):
    key = rng.choice("ab")
    if isinstance(holder, dict):
        holder[key] = value
    elif isinstance(holder, list | collections.deque):
        holder.insert(rng.randint(0, len(holder)), value)
    else:
        setattr(holder, key, value)


def remove(rng, holder):
    with contextlib.suppress(LookupError, AttributeError):
        if isinstance(holder, dict):
            del holder[rng.choice("ab")]
        elif isinstance(holder, list | collections.deque):
            del holder[0]
        else:
            delattr(holder, rng.choice("ab"))


def children(node):
    if isinstance(node, dict):
        return list(node.items())
    if isinstance(node, list | tuple | collections.deque):
        return list(enumerate(node))
    names = vars(node) if hasattr(node, "__dict__") else node.__slots__
    return [(name, getattr(node, name)) for name in names if hasattr(node, name)]


def flatten(root):
    """The graph's nodes, and a value that is equal only for graphs of the same form."""
    nodes, numbers, form = [root], {id(root): 0}, []
    for node in nodes:
        form.append(type(node))
        for key, child in children(node):
            is_node = type(child) in KINDS or (type(child) is tuple and len(child) == 1)
            if is_node and id(child) not in numbers:
                numbers[id(child)] = len(nodes)
                nodes.append(child)
            form.append((key, numbers[id(child)] if is_node else pickle.dumps(child)))
    return nodes, form


def edit(rng, root):
    nodes = [node for node in flatten(root)[0] if type(node) is not tuple]
    holder = rng.choice(nodes)
    if rng.random() < 0.3:
        remove(rng, holder)
    else:
        new = rng.choice(KINDS)()
        put(rng, holder, rng.choice([new, new, (new,), rng.choice(nodes), rng.choice(LEAVES)]))


def random_graph(rng):
    root = []
    for _ in range(rng.randint(1, 40)):
        edit(rng, root)
    return root


@pytest.mark.parametrize("seed", range(10 * ROUNDS))
def test_a_released_snapshot_sees_exactly_what_changed(seed):
    rng, changes = random.Random(seed), 0
    for _ in range(100):
        roots = {"x": random_graph(rng)}
        form, before = flatten(roots["x"])[1], take_snapshot(roots, SCOPE)
        before.release()
        assert before.is_unchanged(roots)
        for _ in range(rng.randint(1, 3)):  # Objects die, and others are born at their addresses.
            edit(rng, roots["x"])
        has_changed = flatten(roots["x"])[1] != form
        changes += has_changed
        assert not (has_changed and before.is_unchanged(roots))
        assert bool(take_snapshot(roots, SCOPE).first_difference(before)) == has_changed
    assert 0 < changes < 100


@pytest.mark.parametrize("seed", range(10 * ROUNDS))
def test_edits_are_put_back(seed):
    rng = random.Random(seed)
    for _ in range(100):
        root = random_graph(rng)
        form, snapshot = flatten(root)[1], take_snapshot({"x": root}, SCOPE)
        for _ in range(5):
            edit(rng, root)
        assert snapshot.restore() is None
        assert flatten(root)[1] == form


@pytest.mark.parametrize("seed", range(10 * ROUNDS))
def test_a_retaken_snapshot_is_as_good_as_new(seed):
    rng = random.Random(seed)
    for _ in range(100):
        roots = {"x": random_graph(rng)}
        form, snapshot = flatten(roots["x"])[1], take_snapshot(roots, SCOPE)
        snapshot.release()
        assert not snapshot.retake({"x": []})
        assert snapshot.retake(roots) and snapshot.retake(roots)
        snapshot.release()
        for _ in range(5):
            edit(rng, roots["x"])
        assert snapshot.restore() is None and flatten(roots["x"])[1] == form
        snapshot.release()
        edit(rng, roots["x"])
        assert flatten(roots["x"])[1] == form or not snapshot.retake(roots)


def test_a_released_snapshot_keeps_nothing_alive():
    holder = types.SimpleNamespace(parts=[np.zeros(3), random.Random(), lambda: holder])
    watchers = [*map(weakref.ref, holder.parts)]
    snapshot = take_snapshot({"x": holder}, SCOPE)
    snapshot.release()
    gc.disable()
    try:
        holder.parts.clear()
        assert [watcher() for watcher in watchers] == [None] * 3
    finally:
        gc.enable()
    assert not snapshot.is_unchanged({"x": holder})


def test_objects_that_a_reading_frees_are_not_touched():
    """A visitor runs Python code, during which another thread may empty any container."""
    parts = []

    class Meddling:
        is_armed = False

        def _reuse_state(self):
            if Meddling.is_armed:
                parts.clear()
            return None, []

    parts += [Meddling(), *(collections.deque([[place]]) for place in range(999))]
    scope = Scope(1.0, follows_code=False, is_lenient=True)
    snapshot = take_snapshot({"x": parts}, scope)
    snapshot.release()
    Meddling.is_armed = True
    assert snapshot.is_unchanged({"x": parts})  # As of when the list was read.
    assert not snapshot.is_unchanged({"x": parts})


def test_the_name_is_the_path_to_what_changed():
    inner = Slotted()
    inner.a = inner.b = 1
    roots = {"dataset": types.SimpleNamespace(table={"key": [0, inner]})}
    before = take_snapshot(roots, SCOPE)
    inner.b = 2
    assert take_snapshot(roots, SCOPE).first_difference(before) == "dataset.table['key'][1].b"


def test_a_container_beyond_the_budget_is_refused_before_it_is_copied():
    with pytest.raises(Uncomparable, match=r"dataset\[0\] is too large") as raised:
        take_snapshot({"dataset": [[0] * 1_000_000]}, Scope(0.001))
    assert raised.value.cost_s < 1e-4


@pytest.mark.parametrize("size_bytes", [1, 33, (1 << 20) - 1, (9 << 20) + 5])
def test_the_digest_sees_every_byte_whatever_the_threads(size_bytes):
    rng, values = random.Random(0), np.zeros(size_bytes, np.uint8)
    digests = set()
    for place in {0, size_bytes - 1, *(rng.randrange(size_bytes) for _ in range(40))}:
        values[place] = 1
        (digest,) = {_core.digest_at(values.ctypes.data, size_bytes, n) for n in (1, 2)}
        assert digest not in digests
        digests.add(digest)
        values[place] = 0


def test_a_difference_is_named_where_the_two_record_different_things():
    """As when the parent imports a library whose settings the first could only note as absent."""

    def absent(spot):
        spot.add(_core.Aspect.VALUE, lambda _: False, title="the settings")

    def present(spot):
        spot.track(lambda _: ["option", 1], layout="attributes", title="the settings")

    first, second = take_snapshot({}, SCOPE), take_snapshot({}, SCOPE)
    absent(Spot(first, 0))
    present(Spot(second, 0))
    assert second.first_difference(first) == first.first_difference(second) == "the settings"
