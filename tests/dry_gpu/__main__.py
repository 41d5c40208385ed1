"""python -m tests.dry_gpu COMMAND [ARGS...] runs a command there. DRY_SM picks the card."""

import os
import sys

from tests.dry_gpu import environment

if len(sys.argv) < 2:
    sys.exit(__doc__)
if not environment.is_available():
    sys.exit("The dry GPU needs Triton and a build of torch for CUDA 13.")
os.environ.update(environment.variables(os.environ.get("DRY_SM", "90")))
os.execvp(sys.argv[1], sys.argv[1:])
