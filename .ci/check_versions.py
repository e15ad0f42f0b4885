"""Print the installed version of each requirement in the arguments, and exit with status 1 if one is not satisfied."""

import sys
from importlib import metadata

from packaging.requirements import Requirement

for requirement in map(Requirement, sys.argv[1:]):
    version = metadata.version(requirement.name)
    if version not in requirement.specifier:
        sys.exit(f"{sys.prefix} has {requirement.name} {version}; expected {requirement}.")
    print(requirement.name, version)
