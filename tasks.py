"""Build a virtual environment beside this file, and run the demo, the tests or the linters in it.

Any recent Python can start this script: uv finds or downloads the one in `.python-version`.
Unknown arguments go to the demo or to pytest.
"""

import argparse
import os
import shutil
import subprocess
import sys
import venv
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).resolve().parent
CONSTRAINTS = ROOT / "constraints.txt"
SCRIPTS = "Scripts" if os.name == "nt" else "bin"
CONSTRAINTS_HEADER = """\
# The tested versions. `python tasks.py upgrade` rewrites this file.
# A range covers two tested versions: Arm's tools need the lower one.
"""


def run_command(*command: object) -> None:
    """Run `command` in the repository's root, and exit with its status if it fails."""
    if status := subprocess.call(list(map(str, command)), cwd=ROOT):
        sys.exit(status)


def find_uv() -> str:
    """Return the path of uv. If it is not on PATH, install it in an environment of its own."""
    scripts = ROOT / ".venv-uv" / SCRIPTS
    if path := shutil.which("uv") or shutil.which("uv", path=scripts):
        return path
    venv.create(scripts.parent, clear=True, with_pip=True)
    run_command(scripts / "python", "-m", "pip", "install", "--quiet", "uv")
    return str(scripts / "uv")


def build_environment(name: str, *extras: str) -> Path:
    """Install the project with `extras` in the directory `name`, and return its scripts."""
    uv, directory = find_uv(), ROOT / name
    version = (ROOT / ".python-version").read_text().strip()
    configuration = directory / "pyvenv.cfg"
    if not configuration.exists() or f" = {version}" not in configuration.read_text():
        run_command(uv, "venv", "--quiet", "--clear", "--python", version, directory)
    project = f".[{','.join(extras)}]" if extras else "."
    install = [uv, "pip", "install", "--python", directory]
    run_command(*install, "--constraints", CONSTRAINTS.name, "--editable", project)
    return directory / SCRIPTS


def upgrade_constraints() -> None:
    """Resolve the latest versions, with and without Arm's tools, and write them to CONSTRAINTS."""
    resolve = [find_uv(), "pip", "compile", "pyproject.toml", "--extra=test", "--extra=lint"]
    resolve += ["--quiet", "--no-header", "--no-annotate", "--python-platform=linux"]
    versions = defaultdict(dict)
    for extra in (["--extra=vela"], []):
        for line in subprocess.check_output([*resolve, *extra], cwd=ROOT, text=True).split():
            package, version = line.split("==")
            versions[package][version] = None
    lines = [
        f"{package}>={lower},<={upper[0]}\n" if upper else f"{package}=={lower}\n"
        for package, (lower, *upper) in sorted(versions.items())
    ]
    CONSTRAINTS.write_text(CONSTRAINTS_HEADER + "".join(lines))


def main() -> None:
    """Run the task that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("task", choices=["install", "demo", "test", "lint", "upgrade"])
    parser.add_argument("--extra", action="append", default=[], help="an extra to install: vela")
    parser.add_argument(
        "--without-arm",
        action="store_true",
        help="test with the newest onnx, and without Arm's tools, which need an older one",
    )
    options, arguments = parser.parse_known_args()
    if arguments and options.task not in ("demo", "test"):
        parser.error(f"unrecognized arguments: {' '.join(arguments)}")
    match options.task:
        case "install":
            scripts = build_environment(".venv", *options.extra)
            print(f"Installed. Activate the environment with {scripts / 'activate'}.")
        case "demo":
            run_command(build_environment(".venv", *options.extra) / "isp2npu", "demo", *arguments)
        case "test":
            with_arm = sys.platform == "linux" and not options.without_arm
            environment = (".venv-arm", "test", "vela") if with_arm else (".venv-latest", "test")
            run_command(build_environment(*environment) / "pytest", *arguments)
        case "lint":
            scripts = build_environment(".venv-latest", "lint")
            run_command(scripts / "ruff", "check", ".")
            run_command(scripts / "ruff", "format", "--check", ".")
            run_command(scripts / "mypy")
            run_command(scripts / "lint-imports")
        case "upgrade":
            upgrade_constraints()


if __name__ == "__main__":
    main()
