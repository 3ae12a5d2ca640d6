"""Opts out of the telemetry of the libraries that isp2npu loads."""

import os
import sys

_ONNXRUNTIME_VARIABLE = "ORT_DISABLE_TELEMETRY"
_HUB_VARIABLE = "HF_HUB_DISABLE_TELEMETRY"


def disable_telemetry() -> None:
    """Turn telemetry off in this process and in its subprocesses.

    A variable that the user has set keeps its value, so `ORT_DISABLE_TELEMETRY=0` opts in. Both
    libraries read their variable on import. One that is already imported is switched off directly.
    """
    unset = [name for name in (_ONNXRUNTIME_VARIABLE, _HUB_VARIABLE) if not os.environ.get(name)]
    os.environ.update(dict.fromkeys(unset, "1"))
    if _ONNXRUNTIME_VARIABLE in unset and (onnxruntime := sys.modules.get("onnxruntime")):
        onnxruntime.disable_telemetry_events()
    if _HUB_VARIABLE in unset and (constants := sys.modules.get("huggingface_hub.constants")):
        setattr(constants, _HUB_VARIABLE, True)
