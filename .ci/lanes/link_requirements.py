"""python link_requirements.py FOLDER

Links pip and the package's requirements, as they are installed here, into the site-packages of
another environment. What only the tests or an extra need stays out, as in a user's install.
"""

import sys
from collections.abc import Iterator
from importlib.metadata import Distribution, distribution
from pathlib import Path

from packaging.requirements import Requirement


def required(name: str, extras: set[str]) -> Iterator[Distribution]:
    for each in map(Requirement, distribution(name).requires or []):
        if not each.marker or any(each.marker.evaluate({"extra": e}) for e in extras | {""}):
            yield distribution(each.name)
            yield from required(each.name, each.extras)


tops = {
    Path(str(package.locate_file(file.parts[0])))
    for package in (distribution("pip"), *required("nasc_kernels", set()))
    for file in package.files or []
    if file.parts[0] not in ("..", "__pycache__")
}
for top in tops:
    Path(sys.argv[1], top.name).symlink_to(top)
