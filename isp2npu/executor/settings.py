"""Isolation of the compiler's torch state from the caller's, in both directions."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from isp2npu.support import threads
from isp2npu.support.errors import InputError, get_first_line


class _ProcessState:
    """torch's process-wide state, held from the first `acquire` to the last `release`.

    The reference count restores the caller's state even if contexts overlap on several threads.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reference_count = 0
        self._restorers = ExitStack()

    def acquire(self, device: torch.device) -> None:
        with self._lock:
            self._reference_count += 1
            if self._reference_count == 1:
                self._restorers.enter_context(_seed_generators(torch.device("cpu"), 0))
                self._restorers.callback(torch.set_default_dtype, torch.get_default_dtype())
                torch.set_default_dtype(torch.float32)
            for backend in _list_backends(device):
                if (precision := backend.fp32_precision) not in ("ieee", "none"):
                    self._restorers.callback(setattr, backend, "fp32_precision", precision)
                    backend.fp32_precision = "ieee"

    def release(self) -> None:
        with self._lock:
            self._reference_count -= 1
            if not self._reference_count:
                self._restorers.close()


_PROCESS_STATE = _ProcessState()


@contextmanager
def configure_torch(
    device: str, intra_op_threads: int | None = None, seed: int | None = None
) -> Iterator[None]:
    """Run torch with fixed settings, and restore the caller's settings on exit.

    Inside the context, gradients are enabled, inference mode and autocast are off, new tensors are
    float32 on the CPU, and convolutions and matrix products use IEEE float32. The outermost context
    seeds the CPU's random generator with 0. Contexts can be nested. Worker threads need no separate
    context: torch's thread-local modes start at these values on every thread.

    Args:
        device: The torch device that the enclosed code uses.
        intra_op_threads: torch's intra-op thread count. The default is the thread budget.
        seed: If not None, seeds the random generators of the CPU and of `device`.

    Raises:
        InputError: If `device` is unknown or unavailable.
    """
    try:
        torch.zeros(1, dtype=torch.float32, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"Cannot use the device '{device}': {get_first_line(error)}") from error
    torch_device = torch.device(device)
    with ExitStack() as stack:
        stack.callback(_PROCESS_STATE.release)
        _PROCESS_STATE.acquire(torch_device)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for device_type in {"cpu", torch_device.type}:
            stack.enter_context(torch.autocast(device_type, enabled=False))
        # A device context intercepts every torch call, so it is entered only to override another.
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        if seed is not None:
            stack.enter_context(_seed_generators(torch_device, seed))
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(intra_op_threads or threads.get_thread_count())
        yield


def _list_backends(device: torch.device) -> list[Any]:
    """Return the holders of `fp32_precision`, each parent before those that inherit from it."""
    backends: Any = torch.backends
    holders = [backends, backends.mkldnn.conv, backends.mkldnn.matmul]
    if device.type == "cuda":
        holders += [backends.cudnn, backends.cudnn.conv, backends.cuda.matmul]
    return holders


@contextmanager
def _seed_generators(device: torch.device, seed: int) -> Iterator[None]:
    """Seed the CPU and `device`. Unlike `torch.manual_seed`, this affects no other device."""
    accelerators = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type):
        torch.default_generator.manual_seed(seed)
        for accelerator in accelerators:
            state = torch.Generator(accelerator).manual_seed(seed).get_state()
            torch.get_device_module(accelerator).set_rng_state(state, accelerator)
        yield
