"""The status page, in a real browser."""

import shutil

import pytest
from servers import running
from services import wait_for


def test_the_live_demo_in_a_browser(tmp_path):
    from playwright.sync_api import expect, sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium")
    with running("demo", "--live") as client, sync_playwright() as playwright:
        page, requested = playwright.chromium.launch(executable_path=chromium).new_page(), []
        page.on("request", lambda request: requested.append(request.url))
        page.goto(str(client.base_url))
        wait_for(lambda: client.get("/v1/model").json()["stream"].get("positives", 0) > 150, 120)
        expect(page.locator("#summary")).to_contain_text("Guard: watching")
        page.get_by_text("Break the click stream").click()
        expect(page.get_by_role("alert")).to_contain_text("clicks arrive", timeout=60_000)
        expect(page.locator("rect").first).to_be_attached()
        page.screenshot(path=tmp_path / "page.png")
        assert all(url.startswith(str(client.base_url)) for url in requested)
