"""The page, in a real Chromium. SCREENSHOTS names a folder for pictures of it."""

import os
import re
import shutil
import signal
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from megatron_ext.ui.runs import find_runs
from tests.harness.processes import free_port

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")]
expect.set_options(timeout=180_000)


@contextmanager
def serving(folder, **environment):
    port = free_port()
    words = [sys.executable, "-m", "megatron_ext", "ui", f"--port={port}"]
    options = {"env": os.environ | environment, "cwd": folder, "start_new_session": True}
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True, **options) as server:
        try:
            assert "the page is at" in server.stdout.readline()
            yield f"http://127.0.0.1:{port}"
        finally:
            os.killpg(server.pid, signal.SIGKILL)


@pytest.fixture
def page(tmp_path):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        page = browser.new_page(viewport={"width": 1500, "height": 1150})
        page.set_default_timeout(120_000)
        page.outside = []

        def stay_here(route):
            if route.request.url.startswith("http://127.0.0.1:"):
                return route.continue_()
            page.outside.append(route.request.url)
            return route.abort()

        page.route("**/*", stay_here)
        yield page
        browser.close()
    for run in find_runs(tmp_path / "runs").values():
        for pid in run.living():
            os.kill(pid, signal.SIGKILL)


def picture(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.evaluate("scrollTo(0, 0)")
        page.wait_for_timeout(1000)
        page.screenshot(path=f"{folder}/{name}.png")


def shows(page, box, pattern):
    expect(page.locator(f"#{box}").locator("textarea, input")).to_have_value(re.compile(pattern))


def status(request):
    try:
        return urllib.request.urlopen(request).status
    except urllib.error.HTTPError as error:
        return error.code


def test_from_the_form_to_a_stopped_run(page, tmp_path):
    with serving(tmp_path) as address:
        assert status(urllib.request.Request(address, headers={"Host": "other.invalid"})) == 400
        page.goto(address)
        page.get_by_role("button", name="Advanced settings").click()
        page.get_by_label("Weight decay").fill("plenty")
        page.get_by_role("button", name="Check", exact=True).click()
        shows(page, "findings", "error: --weight-decay plenty: expected a number")
        picture(page, "error")

        page.get_by_label("Weight decay").fill("0.1")
        page.get_by_label("Maximum steps").fill("20000")
        page.get_by_role("button", name="Advanced settings").click()
        page.get_by_role("button", name="Check", exact=True).click()
        shows(page, "plan", "torch kernels: fits")
        shows(page, "command", "--train-iters 20000")
        picture(page, "set-up")
        page.get_by_role("button", name="Start here").click()
        shows(page, "log", "iteration +30/")

    # The run has outlived that server, and another one finds it.
    with serving(tmp_path, MEGATRON_EXT_PASSWORD="secret") as address:
        assert status(f"{address}/config") == 401
        page.goto(address)
        page.get_by_label("username").fill("anyone")
        page.get_by_label("password").fill("secret")
        page.get_by_role("button", name="Login").click()
        page.get_by_role("tab", name="Runs").click()
        shows(page, "state", "running")
        expect(page.locator("#loss canvas, #loss svg.marks").first).to_be_visible()
        page.get_by_role("button", name="Stop").click()
        shows(page, "state", "stopped")
        shows(page, "log", "successfully saved")
        picture(page, "run")

        page.get_by_role("tab", name="Try a prompt").click()
        page.get_by_role("textbox", name="Prompt", exact=True).fill("1 2 3")
        page.get_by_role("button", name="Generate").click()
        shows(page, "continuation", r"^( \d+)+$")

        page.get_by_text("中文").click()
        page.get_by_role("tab", name="配置").click()
        expect(page.get_by_role("button", name="高级设置")).to_be_visible()
        picture(page, "chinese")
    assert page.outside == []
