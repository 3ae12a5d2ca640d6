"""The entry point of `python -m isp2npu`."""

from isp2npu.cli.commands import run_program

run_program()
