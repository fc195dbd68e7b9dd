"""Parse a generated HTML page, or evaluate JavaScript on it in headless Chromium."""

import html
import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest

_CHROMIUM_FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
)


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.scripts, self.text_nodes = [], [], []
        self.feed(path.read_text(encoding="utf-8"))
        self.text = " ".join(" ".join(self.text_nodes).split())
        self.cards, self.thumbnails = map(json.loads, self.scripts[:2])

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        if self.cdata_elem == "script":
            self.scripts.append(data)
        elif self.cdata_elem != "style":
            self.text_nodes.append(data)


def evaluate_in_browser(path, function_body):
    """Return the result of JavaScript `function_body`, evaluated after the page's script."""
    browser = shutil.which("chromium") or pytest.skip("Chromium is not installed")
    script = f"document.title = JSON.stringify((() => {{{function_body}}})())"
    page = path.read_text(encoding="utf-8").replace("script-src ", "script-src 'nonce-test' ", 1)
    instrumented_path = path.resolve().with_name("instrumented.html")
    instrumented_path.write_text(f"{page}<script nonce=test>{script}</script>", encoding="utf-8")
    command = [
        browser,
        *_CHROMIUM_FLAGS,
        f"--user-data-dir={instrumented_path.with_name('profile')}",
    ]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--no-sandbox")
    command += ["--dump-dom", instrumented_path.as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120).stdout
    return json.loads(html.unescape(re.search("<title>(.*?)</title>", dom)[1]))
