"""The compiler is independent of the caller's torch state, and leaves that state unchanged."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest
import torch

from isp2npu.executor import configure_torch


@contextmanager
def set_default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@contextmanager
def set_precision(backend, precision):
    previous_precision, backend.fp32_precision = backend.fp32_precision, precision
    try:
        yield
    finally:
        backend.fp32_precision = previous_precision


CALLER_CONTEXTS = {
    "inference_mode": torch.inference_mode,
    "no_grad": torch.no_grad,
    "autocast": partial(torch.autocast, "cpu"),
    "default_dtype": partial(set_default_dtype, torch.float64),
    "default_device": partial(torch.device, "meta"),
    "cudnn_precision": partial(set_precision, torch.backends.cudnn.conv, "ieee"),
    "mkldnn_precision": partial(set_precision, torch.backends.mkldnn.matmul, "bf16"),
    "generic_precision": partial(set_precision, torch.backends, "tf32"),
}


def get_torch_state():
    return (
        torch.is_inference_mode_enabled(),
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.get_default_dtype(),
        torch.get_default_device(),
        torch.get_num_threads(),
        torch.backends.fp32_precision,
        torch.backends.cudnn.conv.fp32_precision,
        torch.backends.mkldnn.matmul.fp32_precision,
        torch.get_rng_state().numpy().tobytes(),
    )


def compute_gradient():
    weights = torch.randn(64, 64, requires_grad=True)
    (weights @ weights).square().sum().backward()
    return weights.grad


@pytest.mark.parametrize("context_name", CALLER_CONTEXTS)
def test_settings_override_and_restore_the_caller_state(context_name):
    with configure_torch("cpu", 1):
        expected = compute_gradient()
    torch.rand(1)
    with CALLER_CONTEXTS[context_name]():
        state = get_torch_state()
        with configure_torch("cpu", 1):
            assert torch.backends.mkldnn.matmul.fp32_precision in ("ieee", "none")
            actual = compute_gradient()
        assert get_torch_state() == state
    assert actual.dtype == torch.float32 and torch.equal(actual, expected)


def test_seed_selects_the_random_sequence():
    with configure_torch("cpu", seed=7):
        assert torch.equal(torch.rand(4), torch.rand(4, generator=torch.Generator().manual_seed(7)))


def test_contexts_that_overlap_on_two_threads_restore_the_caller_state():
    entered, released = threading.Event(), threading.Event()

    def get_dtype_after_release():
        with configure_torch("cpu", thread_count):
            entered.set()
            assert released.wait(60)
            return torch.rand(1).dtype

    thread_count = torch.get_num_threads()
    with set_default_dtype(torch.float64), ThreadPoolExecutor(1) as pool:
        state = get_torch_state()
        with configure_torch("cpu", thread_count):
            future = pool.submit(get_dtype_after_release)
            assert entered.wait(60)
        released.set()
        assert future.result() == torch.float32
        assert get_torch_state() == state
