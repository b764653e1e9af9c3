"""Runs a command on the emulation: python -m tests.cuda.emulation [OPTION...] COMMAND..."""

import argparse
import dataclasses
import os
import sys
from pathlib import Path

from tests.cuda.emulation.gpu import Settings

parser = argparse.ArgumentParser("python -m tests.cuda.emulation", description=__doc__)
for field in dataclasses.fields(Settings):
    kind = {"action": "store_true"} if field.type is bool else {"type": field.type}
    parser.add_argument(f"--{field.name}", default=field.default, **kind)
parser.add_argument("program")
parser.add_argument("arguments", nargs=argparse.REMAINDER)
options = vars(parser.parse_args())
command = [options.pop("program"), *options.pop("arguments")]
# The environment's own programs come first, whether or not it has been activated.
path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
os.execvpe(command[0], command, os.environ | Settings(**options).environment() | {"PATH": path})
