"""The marker `sampled`, which keeps a covering sample of a test's cases in `make test`.

Each row of each `parametrize` is in the sample at least once, so a grid of 20 × 2 × 3 cases shrinks
to 20. `sampled(at_most=5)` stops at five. On a `pytest.param`, it thins only that value's cases.
"""

from collections import Counter, defaultdict
from zlib import crc32


def left_out(items):
    """The cases that are not in their test's sample, and so are marked `thorough`."""
    tests = defaultdict(list)
    for item in items:
        marker = item.get_closest_marker("sampled")
        if marker and hasattr(item, "callspec") and not item.get_closest_marker("slow"):
            tests[item.parent, item.originalname, marker.kwargs.get("at_most")].append(item)
    return [item for (*_, most), cases in tests.items() for item in _beyond_a_cover(cases, most)]


def _beyond_a_cover(cases, at_most):
    """Rows take turns, and ties go by a hash, so that tests on one grid keep different cases."""
    rest = {case: _rows(case) for case in sorted(cases, key=lambda c: crc32(c.name.encode()))}
    uses = Counter(dict.fromkeys((row for rows in rest.values() for row in rows), 0))
    while not all(uses.values()) and len(cases) - len(rest) != at_most:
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
