"""What importing a library and building its first layer adds to `import torch`."""

import os
import subprocess
import sys

from bench import peers
from bench.results import KANEXT, Race, Result

FIRST_LAYER = {
    KANEXT: "import kanext; kanext.KANLinear(4, 4)",
    "inkan": "import inkan; inkan.KANLayer(4, 4)",
    "flashkan": "import flashkan; flashkan.KANLayer(4, 4)",
    "convkan": "from convkan.kanlinear import KANLinear; KANLinear(4, 4)",
}


def seconds(code):
    timed = f"import time, torch; t = time.perf_counter(); {code}; print(time.perf_counter() - t)"
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # pip has compiled the peers
    return float(subprocess.check_output([sys.executable, "-c", timed], env=environment))


def test_import(rounds, record):
    samples = {
        name: [seconds(code) for _ in range(min(rounds, 3))]
        for name, code in FIRST_LAYER.items()
        if name == KANEXT or peers.installed(name)
    }
    record(Result("import-and-build", "import", {"forward": Race(samples)}))
