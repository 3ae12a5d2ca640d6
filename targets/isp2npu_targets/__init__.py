"""Target profiles, the integer lowering, the emulator and the emitters."""

import isp2npu  # noqa: F401 - It disables telemetry before a submodule imports a library.
