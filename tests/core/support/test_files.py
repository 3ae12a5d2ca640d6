import os
import signal

import pytest

from helpers.subprocesses import run_python


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_termination_during_write_leaves_no_temporary_file(name, tmp_path):
    path = tmp_path / "out.onnx"
    path.write_bytes(b"old")
    process = run_python(
        "import pathlib, signal, sys\n"
        "from isp2npu.support.files import write_files\n"
        f"signal.signal(signal.{name}, signal.SIG_DFL)\n"
        f"pathlib.Path.replace = lambda *_: signal.raise_signal(signal.{name})\n"
        "write_files({pathlib.Path(sys.argv[1]): b'new'})",
        path,
    )
    assert process.returncode == -signal.Signals[name]
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"
