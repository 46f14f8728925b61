"""The marker `sampled`, which keeps a covering sample of a test's cases and marks the rest slow.

Each row of each `parametrize` is in the sample at least once, so a grid of 20 × 2 × 3 cases shrinks
to 20. `sampled(backend="triton")` thins only the cases with that value, and keeps all others.
"""

from collections import Counter, defaultdict
from zlib import crc32


def left_out(items):
    """The cases that are not in their test's sample."""
    tests = defaultdict(list)
    for item in items:
        marker = item.get_closest_marker("sampled")
        if marker is None or item.get_closest_marker("slow") or not hasattr(item, "callspec"):
            continue
        if all(item.callspec.params.get(name) == value for name, value in marker.kwargs.items()):
            tests[item.parent, item.originalname].append(item)
    return [item for cases in tests.values() for item in _beyond_a_cover(cases)]


def _beyond_a_cover(cases):
    """Rows take turns, and ties go by a hash, so that tests on one grid keep different cases."""
    rest = {case: _rows(case) for case in sorted(cases, key=lambda c: crc32(c.name.encode()))}
    uses = Counter(dict.fromkeys((row for rows in rest.values() for row in rows), 0))
    while not all(uses.values()):
        chosen = min(rest, key=lambda case: _preference([uses[row] for row in rest[case]]))
        uses.update(rest.pop(chosen))
    return list(rest)


def _preference(uses):
    return -uses.count(0), sum(uses)


def _rows(case):
    """Its row in each `parametrize`, by identity, since a value may be a list or a tensor."""
    given = (marker.args[0] for marker in case.iter_markers("parametrize"))
    groups = (names.replace(",", " ").split() if type(names) is str else names for names in given)
    return [tuple((name, id(case.callspec.params[name])) for name in names) for names in groups]
