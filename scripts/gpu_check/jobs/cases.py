"""With a pattern, names its conformance cases. With a device and names, runs those cases."""

import sys

from ferrule.conformance.suite import select
from ferrule.conformance.target import Target
from ferrule.errors import DeviceLostError
from scripts.gpu_check.processes import emit


def run(device: str, *names: str) -> None:
    cases = {case.name: case for case in select(full=True)}
    with Target(device) as target:
        for name in names:
            emit(name=name)
            result = target.run(cases[name])
            emit(name=name, result=(result.outcome, result.detail))
            if result.detail.startswith(DeviceLostError.__name__):
                return  # CUDA would fail every later case in this process.


if __name__ == "__main__":
    if sys.argv[2:]:
        run(*sys.argv[1:])
    else:
        emit(names=[case.name for case in select(match=sys.argv[1])])
