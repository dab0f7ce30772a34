"""The built manual in headless Chromium: its search, and its layout on a small phone."""

import functools
import http.server
import subprocess
import sys

import pytest
from playwright.sync_api import expect

import fluxlike as fl
from tests.full.chromium import PHONE, launched, serving
from tests.helpers import ROOT

# Puts queries to the theme's own worker, as its search box does. Each gives its best location.
BEST_OF_EACH = """async queries => {
    const worker = new Worker(JSON.parse(__config.textContent).search);
    const ask = message => new Promise(resolve => {
        worker.onmessage = event => resolve(event.data.data);
        worker.postMessage(message);
    });
    const index = await (await fetch("search/search_index.json")).json();
    await ask({type: 0, data: {...index, options: {}}});
    const best = {};
    for (const query of queries)
        best[query] = (await ask({type: 2, data: query})).items[0]?.[0].location;
    return best;
}"""
OFF_THE_SCREEN = """elements => elements.filter(element => {
    const text = document.createRange();
    text.selectNodeContents(element);
    return text.getBoundingClientRect().right > 320;
}).map(element => element.innerText)"""


class Handler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    build = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", folder]
    subprocess.run(build, cwd=ROOT, check=True)
    return folder


@pytest.fixture(scope="module")
def address(site):
    handler = functools.partial(Handler, directory=site)
    with serving(http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)) as address:
        yield address


@pytest.fixture(scope="module")
def browser():
    with launched() as browser:
        yield browser


@pytest.fixture
def phone(browser):
    with browser.new_page(**PHONE) as page:
        page.route("**/workers/*", lambda route: route.abort())  # each page would index the site
        yield page


def best_of_each(browser, address, queries):
    with browser.new_page() as page:
        page.goto(address)
        return page.evaluate(BEST_OF_EACH, list(queries))


def test_every_public_name_finds_its_own_entry_first(browser, address):
    entries = {name: name for name in (*fl.__all__, "Trainer.fit", "Trainer.save")}
    entries["onehot"] = "onehot.onehot"
    for name in fl.models.__all__:
        entries[name] = entries[f"models.{name}"] = f"models.{name}"
    wanted = {
        prefix + name: f"fluxlike.{entry}"
        for name, entry in entries.items()
        for prefix in ("", "fl.", "fluxlike.")
    }
    found = best_of_each(browser, address, wanted)
    assert {query: str(place).partition("#")[2] for query, place in found.items()} == wanted


def test_a_topic_still_finds_its_page_first(browser, address):
    wanted = {
        "schedules": "optimisers/",
        "resuming": "resuming/",
        "half precision": "precision/",
        "loading data": "data/",
        "choosing a loss": "losses/",
    }
    found = best_of_each(browser, address, wanted)
    assert {query: place.partition("#")[0] for query, place in found.items()} == wanted


@pytest.mark.parametrize(("query", "name"), [("fl.gpu", "gpu"), ("fl.Dense()", "Dense")])
def test_the_search_box_leads_to_the_entry(query, name, browser, address):
    with browser.new_page() as page:
        page.goto(address)
        page.get_by_role("textbox", name="Search").press_sequentially(query)
        expect(page.locator(".md-search-result h2").first).to_have_text(name, timeout=60_000)
        page.keyboard.press("Enter")
        page.wait_for_url(f"**/reference/**#fluxlike.{name}")


def test_a_phone_shows_every_argument_in_the_reference_whole(phone, address, site):
    for file in sorted(site.glob("reference/*/index.html")):
        phone.goto(address + file.relative_to(site).as_posix())
        parts = phone.locator(".doc-heading, .doc-signature code, .doc-section-item")
        assert parts.evaluate_all(OFF_THE_SCREEN) == []
    phone.goto(address + "reference/training/")
    expect(phone.locator("li.doc-section-item", has_text="shard_params")).to_be_visible()
