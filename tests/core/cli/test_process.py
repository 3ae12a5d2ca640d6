from helpers.subprocesses import run_python


def test_names_print_in_any_encoding():
    script = "from isp2npu.cli import terminal; terminal.print_lines('ch\\xebp')"
    assert run_python(script, PYTHONIOENCODING="ascii").stdout == "ch\\xebp\n"


def test_command_exits_silently_after_creating_optimizer():
    process = run_python(
        "import torch\n"
        "from isp2npu.cli.commands import run_program\n"
        "torch.optim.Adam([torch.zeros(1, requires_grad=True)])\n"
        "run_program()",
        "--version",
    )
    assert (process.returncode, process.stderr) == (0, "")
