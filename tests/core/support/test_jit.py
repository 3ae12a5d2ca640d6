from numba.core import caching

from helpers.subprocesses import run_python
from isp2npu.support.jit import jit_kernel


def test_kernel_runs_without_writable_cache_directory(monkeypatch):
    def increment(value):
        return value + 1

    def refuse_directory(_locator):
        raise PermissionError

    assert jit_kernel()(increment).stats.cache_path is not None
    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", refuse_directory)
    kernel = jit_kernel()(increment)
    assert kernel(1) == 2 and kernel.stats.cache_path is None


def test_all_kernel_modules_import_without_writable_cache_directory():
    process = run_python(
        "from numba.core import caching\n"
        "caching.CacheImpl._locator_classes = []\n"
        "import isp2npu_passes.quantize.quantizer, isp2npu_targets.emulator.integer_emulator"
    )
    assert process.returncode == 0, process.stderr
