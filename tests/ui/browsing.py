"""A server with the page, and a person at a 1,280 x 800 Chromium."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager

from playwright.sync_api import expect

from tests.harness.processes import free_port

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
expect.set_options(timeout=120_000)


@contextmanager
def serving(folder, *flags):
    port = free_port()
    words = [sys.executable, "-m", "megatron_ext", "ui", f"--port={port}", *flags]
    with subprocess.Popen(words, text=True, cwd=folder, stdout=subprocess.PIPE) as server:
        try:
            assert "the page is at" in server.stdout.readline()
            server.address = f"http://127.0.0.1:{port}"
            yield server
        finally:
            server.kill()


class Visitor:
    def __init__(self, browser, **options):
        self.page = browser.new_page(viewport={"width": 1280, "height": 800}, **options)
        self.page.set_default_timeout(120_000)
        self.faults = []
        self.page.on("pageerror", self.faults.append)
        self.page.route(lambda url: not url.startswith("http://127.0.0.1:"), self._refuse)

    def _refuse(self, route):
        self.faults.append(route.request.url)
        route.abort()

    def __getitem__(self, selector):
        return self.page.locator(selector)

    def sees(self, selector, text):
        expect(self[selector]).to_contain_text(text)

    def field(self, name):
        return self[f"#field-{name}"].locator("input, textarea").first

    def types(self, **values):
        for name, value in values.items():
            self.field(name).fill(str(value))

    def ticks(self, *labels):
        for label in labels:
            self.page.get_by_label(label, exact=True).check()

    def picks(self, menu, option):
        menu.click()
        self.page.get_by_role("option", name=option, exact=True).click()

    def clicks(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()

    def opens(self, tab):
        self.page.get_by_role("tab", name=tab, exact=True).click()

    def unfolds(self, *titles):
        for title in titles:
            button = self["button.label-wrap"].filter(has_text=title)
            if "open" not in button.get_attribute("class").split():
                button.click()

    def checks(self, outcome="No errors"):
        self.clicks("Check")
        self.sees("#findings", outcome)

    def copies(self, name="command", tab="Command"):
        self.opens(tab)
        expect(self[f"#{name} textarea"]).not_to_have_value(re.compile("^$|^# Fix"))
        return self[f"#{name} textarea"].input_value()

    def starts(self, name):
        self.types(name=name)
        self.clicks("Start")
        self.sees("#run-status h2", name)

    def photographs(self, name):
        """SCREENSHOTS names a folder for pictures of the page, light and dark."""
        if folder := os.environ.get("SCREENSHOTS"):
            for scheme in ("dark", "light"):
                self.page.emulate_media(color_scheme=scheme)
                self.page.wait_for_timeout(800)
                self.page.screenshot(path=f"{folder}/{name}-{scheme}.png")
