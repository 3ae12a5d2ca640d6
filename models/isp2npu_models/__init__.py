"""Trainable networks and ISP blocks, their training code and their shipped weights."""

import isp2npu  # noqa: F401 - It disables telemetry before a submodule imports a library.
