from pathlib import Path

import pytest

from tests.reports import stored

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def report(bmc, tmp_path_factory):
    job = stored.whole_job(tmp_path_factory.mktemp("job"), text=stored.HOSTILE)
    return Path(bmc("report", job, "--json").json["path"]).as_uri()


def test_the_page_needs_no_network_and_shows_markup_as_text(browser, report):
    # Without the page's content policy, so that it is the escaping that is tested.
    page = browser.new_page(bypass_csp=True)
    requests, complaints = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.goto(report)

    assert (requests, complaints) == ([report], [])
    assert page.locator("script, img, link, iframe").count() == 0
    assert page.title() == f"{stored.HOSTILE} · BMC report"
    for shown in ("h1", "#answers .text", "#bridging .text ins", "#heat-map .text"):
        assert stored.HOSTILE in "".join(page.locator(shown).all_text_contents())


@pytest.mark.parametrize("width", [1280, 390])
def test_every_section_is_drawn_within_the_window(browser, report, width, tmp_path):
    page = browser.new_page(viewport={"width": width, "height": 900})
    page.goto(report)
    page.screenshot(path=tmp_path / "report.png", full_page=True)

    assert page.evaluate("document.documentElement.scrollWidth") == width
    for link in page.locator("nav a").all():
        assert page.locator(link.get_attribute("href")).is_visible()
    loss = page.locator("#curves polyline").first
    assert loss.bounding_box()["width"] > 100
    assert loss.evaluate("line => getComputedStyle(line).stroke") != "none"
    tokens = page.locator("#heat-map .text").first.locator(".token")
    shades = [token.evaluate("token => getComputedStyle(token).backgroundColor") for token in tokens.all()]
    assert len(set(shades[:4])) == 4

    folded = page.locator("#answers details").nth(1)
    assert not folded.locator("article").first.is_visible()
    folded.locator("summary").click()
    assert folded.locator("article").first.is_visible()
