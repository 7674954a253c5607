"""The report, in a real browser."""

import json

from selenium.webdriver.common.by import By

from tests.browser import chromium, resize
from tests.coordinator.probes import exact_fleet, operator

HOSTILE = "</td><img src=x onerror=alert(1)>{{7*7}}" + "W" * 90


def requested(browser):
    events = (json.loads(entry["message"])["message"] for entry in browser.get_log("performance"))
    urls = (
        e["params"]["request"]["url"] for e in events if e["method"] == "Network.requestWillBeSent"
    )
    return [url for url in urls if not url.startswith(("data:", "chrome"))]


def test_the_report_shows_each_removal_and_needs_nothing_else(fleet, tmp_path):
    page = tmp_path / "report.html"
    removals = [fleet.withdraw("d0").removal, fleet.forget_class("Scan").removal]
    fleet.intake.forget_devices(["d2"], method="auto", compromised=False, strict=False)
    operator(fleet).report(page)
    plain = exact_fleet(tmp_path)
    operator(plain).add_class(HOSTILE)
    plain.forget_class(HOSTILE)
    operator(plain).report(hostile := tmp_path / "hostile.html")
    plain.close()

    with chromium() as browser:
        browser.get(page.as_uri())
        assert (
            "2 of 3 deletion requests are met" in browser.find_element(By.CLASS_NAME, "lead").text
        )
        *met, waiting = browser.find_elements(By.TAG_NAME, "article")
        for article, removal in zip(met, removals, strict=True):
            assert not any(word in article.text for word in ("z went", "belief", "the house"))
            article.find_element(By.CSS_SELECTOR, ".technical summary").click()
            assert all(check.summary in article.text for check in removal.checks)
            assert f"Model {removal.before.version} {removal.after.version}" in article.text
            assert f"{removal.cost.seconds:.1f} seconds" in article.text
        assert "Suppressed" in met[1].find_element(By.CLASS_NAME, "badge").text
        steering = removals[0].steering
        assert len(met[0].find_elements(By.TAG_NAME, "circle")) == len(steering.rounds)
        assert len(met[0].find_elements(By.CLASS_NAME, "conflict")) == len(steering.conflict_heads)
        assert "still holds it" in waiting.text
        curve = browser.find_element(By.CSS_SELECTOR, "#detector polyline")
        assert len(curve.get_attribute("points").split()) == len(fleet.store.runs[1].curve)
        assert "Scan forgotten" in browser.find_element(By.CLASS_NAME, "bars").text
        assert requested(browser) == [page.as_uri()]

        for file in (page, hostile):
            browser.get(file.as_uri())
            for width in (1200, 360):
                resize(browser, width)
                assert (
                    browser.execute_script("return document.documentElement.scrollWidth") <= width
                )
        assert HOSTILE in browser.find_element(By.TAG_NAME, "h3").text
        assert browser.find_elements(By.TAG_NAME, "img") == []
        assert browser.get_log("browser") == []
