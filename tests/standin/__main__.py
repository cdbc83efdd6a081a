"""Run a command with stand-in GPUs, as in: python -m tests.standin --memory 8G jupyter lab"""

import argparse
import os
import sys
from pathlib import Path

from tests.standin.build import OPTIONS, UnavailableError, get_library_variables, get_option_variables

parser = argparse.ArgumentParser(
    description=__doc__, allow_abbrev=False, epilog="Names and sizes can be lists: --gpus 2 --memory 8G,24G"
)
for name, description in OPTIONS.items():
    parser.add_argument(f"--{name.replace('_', '-')}", help=description, default=argparse.SUPPRESS)
parser.add_argument("command", nargs=argparse.REMAINDER)
options = vars(parser.parse_args())
command = options.pop("command")
if not command:
    parser.error("no command given")
try:
    variables = get_library_variables() | get_option_variables(**options)
except UnavailableError as error:
    sys.exit(str(error))
variables["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
os.execvpe(command[0], command, os.environ | variables)
