"""A picture of a page of a project's latest compile: `python -m benchmarks.screenshots PROJECT summary.md demo.png`.

Give more pairs of an artifact and a file for more pictures. It needs chromium on PATH.
"""

import json
import shutil
import subprocess
import sys
from itertools import batched

from playwright.sync_api import sync_playwright


def main(project: str, *pairs: str) -> None:
    command = [sys.executable, "-m", "kit", "ui", project, "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server, sync_playwright() as playwright:
        try:
            url = json.loads(next(iter(server.stdout or ())))["url"]
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(viewport={"width": 1280, "height": 800})
            page.set_default_timeout(120_000)
            page.route(lambda address: not address.startswith(url.partition("/#")[0]), lambda route: route.abort())
            page.goto(url)
            for artifact, file in batched(pairs, 2, strict=True):
                page.get_by_text(artifact, exact=True).first.click()
                page.get_by_text(f"/artifacts/{artifact}").first.wait_for(state="attached")
                page.locator("[data-testid=markdown-view-source-button]").first.wait_for(state="attached")
                page.wait_for_timeout(3000)
                page.get_by_text("Path: file:").first.evaluate("line => line.style.visibility = 'hidden'")
                page.screenshot(path=file, clip={"x": 200, "y": 40, "width": 1070, "height": 495})
        finally:
            server.kill()


if __name__ == "__main__":
    main(*sys.argv[1:])
