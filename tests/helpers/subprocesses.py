"""Running Python code in a subprocess with a clean environment."""

import os
import subprocess
import sys

TELEMETRY_VARIABLES = ("ORT_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY")


def run_python(script, *arguments, **variables):
    inherited = {key: value for key, value in os.environ.items() if key not in TELEMETRY_VARIABLES}
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, env=inherited | variables, capture_output=True, text=True)
