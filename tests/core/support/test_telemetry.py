import pytest

from helpers.subprocesses import TELEMETRY_VARIABLES, run_python

PRINT_VARIABLES = f"import os; print(*(os.environ[name] for name in {TELEMETRY_VARIABLES}))"


@pytest.mark.parametrize(
    "package", ["isp2npu", "isp2npu_passes", "isp2npu_targets", "isp2npu_models"]
)
def test_import_disables_telemetry_for_subprocesses_before_libraries_load(package):
    process = run_python(
        f"import subprocess, sys, {package}\n"
        "assert not {'onnxruntime', 'huggingface_hub'} & sys.modules.keys()\n"
        f"subprocess.run([sys.executable, '-c', {PRINT_VARIABLES!r}])"
    )
    assert process.stdout.split() == ["1", "1"], process.stderr


def test_user_can_opt_in_to_telemetry():
    script = f"import isp2npu; {PRINT_VARIABLES}"
    process = run_python(script, ORT_DISABLE_TELEMETRY="0", HF_HUB_DISABLE_TELEMETRY="")
    assert process.stdout.split() == ["0", "1"]


def test_telemetry_of_imported_libraries_is_disabled():
    process = run_python(
        "import sys, unittest.mock, huggingface_hub.constants as constants\n"
        "onnxruntime = sys.modules['onnxruntime'] = unittest.mock.Mock()\n"
        "import isp2npu\n"
        "print(onnxruntime.disable_telemetry_events.call_count, constants.HF_HUB_DISABLE_TELEMETRY)"
    )
    assert process.stdout.split() == ["1", "True"], process.stderr


def test_onnxruntime_writes_no_device_identifier(tmp_path):
    process = run_python(
        "import os, isp2npu\n"
        "assert os.environ['ORT_DISABLE_TELEMETRY'] == '1'\n"
        "import isp2npu.graph.session, onnxruntime\n"
        "onnxruntime.get_available_providers()",
        HOME=str(tmp_path),
        XDG_CACHE_HOME=str(tmp_path),
    )
    assert process.returncode == 0, process.stderr
    assert list(tmp_path.iterdir()) == []
