"""The pages, in a real browser that is as narrow as a phone and in dark mode."""

import os
import shutil
import signal

import pytest
from playwright.sync_api import expect, sync_playwright
from servers import rank, running
from services import wait_for

import clickleaf


@pytest.fixture
def page():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        login = {"username": "", "password": "secret"}
        yield browser.new_page(viewport={"width": 375, "height": 700}, color_scheme="dark", http_credentials=login)


def says(page, words):
    expect(page.get_by_role("alert")).to_contain_text(words, timeout=90_000)
    assert page.evaluate("document.documentElement.scrollWidth") <= 375


def test_the_live_demo(page, tmp_path):
    with running("demo", "--live") as client:
        requested = []
        page.on("request", lambda request: requested.append(request.url))
        page.goto(str(client.base_url))
        says(page, "Healthy")

        def gain():
            last = client.get("/v1/status").json()["history"][-1]
            return last.get("frozen_ne", 0) - last.get("learning_ne", 0)

        wait_for(lambda: gain() > 0.02, 120)
        expect(page.locator("figure.wide polyline")).to_have_count(2)
        page.get_by_text("Break the click stream").click()
        says(page, "setting rows aside")
        expect(page.locator("rect").first).to_be_attached()
        page.screenshot(path=tmp_path / "page.png", full_page=True)
        assert all(url.startswith(str(client.base_url)) for url in requested)


def test_a_fleet_server_behind_a_token(page, model, redis_server, tmp_path):
    model.save(tmp_path / "model")
    home = f"redis://:s3cret@127.0.0.1:{redis_server.port}"
    options = "--workers", 2, "--impressions", f"{home}/i", "--clicks", f"{home}/c"
    with running("serve", tmp_path / "model", *options, CLICKLEAF_TOKEN="secret") as client:
        client.headers["authorization"] = "Bearer secret"
        page.goto(str(client.base_url))
        says(page, "Idle")
        rank(client)
        says(page, "Healthy")
        (tmp_path / "model").write_bytes(b"torn")
        says(page, "A new model was refused")
        redis_server.stop()
        says(page, "Cannot write to redis")
        os.kill(client.child.pid, signal.SIGSTOP)
        try:
            says(page, "Upkeep is hung")
        finally:
            os.kill(client.child.pid, signal.SIGCONT)
    says(page, "does not answer")


def test_a_learning_server_that_starts_pauses_and_hangs(page, model, tmp_path, cli):
    model.save(tmp_path / "model")
    with running("serve", tmp_path / "model", "--learn", "--state", tmp_path / "state") as client:
        page.goto(str(client.base_url))
        says(page, "Idle")
        cli("state", "pause", tmp_path / "state")
        says(page, "Learning is paused")
        status = client.get("/v1/status").json()
        held = {"reason": "The click rate has risen.", "since": "today", "until": None, "treatment": "held"}
        for stream, words in (
            ({}, "Starting"),
            (status["stream"] | {"guard": "tripped", "faults": [held]}, "holding the level"),
        ):
            page.route("**/v1/status", lambda route, _, stream=stream: route.fulfill(json=status | {"stream": stream}))
            says(page, words)
        page.unroute_all()
        os.kill(client.child.pid, signal.SIGSTOP)
        try:
            says(page, "hung or overloaded")
            says(page, "What is shown is")
        finally:
            os.kill(client.child.pid, signal.SIGCONT)


def test_a_page_of_scores(page, model, later, tmp_path):
    clickleaf.evaluate(model, later, by=["site", "ad"], baseline="true_p", gate=True, html=tmp_path / "scores.html")
    page.goto((tmp_path / "scores.html").as_uri())
    expect(page.locator("#verdict")).to_contain_text("Its mean p is")
    assert page.locator("table").nth(1).locator("tr").count() == 1 + 6 + 30
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    page.screenshot(path=tmp_path / "page.png", full_page=True)
