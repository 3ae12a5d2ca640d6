"""Cycle and memory estimates from Arm's Vela compiler."""

import csv
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

_MAX_MESSAGE_LENGTH = 400
"""In characters. A longer error line from Vela is truncated."""


class VelaError(Exception):
    """Vela did not compile a file."""


def estimate_cost(summaries: list[dict[str, str]]) -> dict[str, int]:
    """Combine the `run_vela` summaries of the segments, which run one at a time and share SRAM."""
    metrics = {"cycles": sum(int(float(row["cycles_total"])) for row in summaries)}
    for memory in ("sram", "dram", "off_chip_flash"):
        byte_counts = [round(1024 * float(row[f"{memory}_memory_used"])) for row in summaries]
        if any(byte_counts):
            metrics[f"{memory}_bytes"] = max(byte_counts) if memory == "sram" else sum(byte_counts)
    return metrics


def run_vela(flatbuffer: bytes, configuration: str) -> dict[str, str]:
    """Compile a TOSA file under Vela's default system configuration, and return its summary.

    Vela has no CPU fallback for TOSA: what it compiles runs on the accelerator entirely.

    Raises:
        VelaError: Vela failed. The message is its last error line, or its exit status.
    """
    with TemporaryDirectory() as directory:
        Path(directory, "model.tosa").write_bytes(flatbuffer)
        command = [sys.executable, "-m", "ethosu.vela", f"--accelerator-config={configuration}"]
        process = subprocess.run(
            [*command, "--output-dir", ".", "model.tosa"],
            cwd=directory,
            capture_output=True,
            text=True,
        )
        summary_paths = list(Path(directory).glob("*summary*.csv"))
        if process.returncode or not summary_paths:
            lines = (process.stdout + process.stderr).splitlines()
            errors = [line.strip() for line in lines if "error" in line.lower()]
            raise VelaError(
                errors[-1][:_MAX_MESSAGE_LENGTH] if errors else f"exit status {process.returncode}"
            )
        with summary_paths[0].open(newline="") as file:
            return next(csv.DictReader(file))
