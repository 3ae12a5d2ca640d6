"""The built-in passes. Each registers through the `isp2npu.passes` entry point."""

import isp2npu  # noqa: F401 - It disables telemetry before a submodule imports a library.
