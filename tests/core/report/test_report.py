"""The HTML report."""

import os
import re
import shutil
import subprocess
from html import escape
from pathlib import Path

import onnx
import pytest

from helpers.graph_builder import build_classifier

MARKUP_NAME = '</td><img src=x onerror="document.title=1">&'


@pytest.fixture
def report_path(shell):
    model = build_classifier()
    model.graph.name = MARKUP_NAME
    for node in model.graph.node:
        node.name += MARKUP_NAME
    onnx.save(model, "markup.onnx")
    command = "compile markup.onnx --calib images --mean 120 --std 60 --pass visionisp -o o.onnx"
    shell(f"{command} --report compile.html")
    shell("verify markup.onnx o.onnx --data images --min-snr 99 --report verify.html", 1)
    return Path("verify.html")


def test_report_is_complete_and_escapes_names(report_path, shell):
    passed_page, failed_page = (
        path.read_text("utf-8") for path in (Path("compile.html"), report_path)
    )
    assert (
        "<strong>Passed" in passed_page
        and "<strong>Failed" in failed_page
        and "under 99" in failed_page
    )
    for text in (passed_page, failed_page):
        assert MARKUP_NAME not in text and escape("</td><img src=x") in text
        assert len(re.findall('src="data:image/png', text)) == text.count("<img") == 3
        assert all(f"<td>{stage}</td>" in text for stage in ("ISP", "link", "accelerator", "host"))
    assert (
        "input" in shell("verify markup.onnx o.onnx --data images --report markup.onnx", 2).stderr
    )


def test_browser_renders_names_as_text(report_path, tmp_path):
    browser = shutil.which("chromium") or pytest.skip("chromium is not on PATH")
    flags = [
        "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync",
        "--disable-background-networking", "--disable-component-update",
        f"--user-data-dir={tmp_path / 'browser'}",
        *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
    ]  # fmt: skip
    command = [browser, *flags, "--dump-dom", report_path.resolve().as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert dom.count("<img") == 3 and "<title>&lt;/td&gt;&lt;img src=x" in dom
    assert re.search(r'id="worst".*&lt;img src=x', dom, re.S)
