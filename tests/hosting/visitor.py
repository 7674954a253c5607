"""Somebody at the console: in Chromium, or as bare forms over HTTP."""

import re
from contextlib import contextmanager, suppress
from html import unescape

import pytest
from selenium.common import NoSuchElementException, StaleElementReferenceException
from selenium.webdriver.common.by import By

from tests.browser import chromium, resize
from tests.e2e.processes import until

WIDTHS = (1200, 360)


class Visitor:
    def __init__(self, browser, url, downloads):
        self.browser, self._url, self._downloads = browser, url, downloads
        behaviour = {"behavior": "allow", "downloadPath": str(downloads)}
        browser.execute_cdp_cmd("Browser.setDownloadBehavior", behaviour)

    @property
    def text(self):
        return self.browser.execute_script("return document.querySelector('main').innerText")

    def open(self, path):
        self.browser.get(self._url + path)

    def sign_in(self, token):
        self.fill(token=token)
        self.press("Sign in")

    def fill(self, form="", **fields):
        """`form` is the last word of its address, where several have such fields."""
        within = f'form[action$="/{form}"] ' if form else ""
        for name, value in fields.items():
            field = self.browser.find_element(By.CSS_SELECTOR, f'{within}[name="{name}"]')
            if field.tag_name == "textarea":  # as if pasted, since a typed tab would leave it
                self.browser.execute_script("arguments[0].value = arguments[1]", field, value)
            elif value is True:
                field.click()
            else:
                field.send_keys(value)

    def press(self, label, fails=False):
        """A link or a button, and wait for the next page."""
        self.browser.execute_script("window.isLeft = true")
        self._click(label)
        is_new = "return !window.isLeft && document.readyState == 'complete'"
        until(lambda: self.browser.execute_script(is_new), f"the page after {label!r}")
        assert bool(self.browser.find_elements(By.ID, "error")) == fails, self.text

    def download(self, label, name):
        self._click(label)
        until((file := self._downloads / name).exists, name)
        return file

    def sees(self, *words):
        """On this page, which may change by itself. It must also fit each width."""
        with suppress(pytest.fail.Exception):  # the assertion says more
            until(lambda: all(each in self.text for each in words), words)
        assert [each for each in words if each not in self.text] == [], self.text
        for width in WIDTHS:
            resize(self.browser, width)
            assert self.browser.execute_script("return document.body.scrollWidth") <= width

    def complaints(self):
        return [entry["message"] for entry in self.browser.get_log("browser")]

    def _click(self, label):
        def is_pressed():
            named = f'normalize-space()="{label}" or @aria-label="{label}"'
            try:
                self.browser.find_element(By.XPATH, f"(//a|//button)[{named}]").send_keys("\n")
            except (NoSuchElementException, StaleElementReferenceException):  # the page is live
                return False
            return True

        until(is_pressed, f"{label!r} in {self.text!r}")


@contextmanager
def visiting(fleet):
    with chromium() as browser:
        yield Visitor(browser, fleet.url, fleet.folder)


def signed_in(fleet, token):
    """A client, and the hidden fields that its forms need."""
    client = fleet.client(follow_redirects=True)
    client.post("/sign-in", data={"token": fleet.tokens.get(token, token)})
    return client, {"proof": hidden(client.get("/"))["proof"]}


def hidden(page):
    found = re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', page.text)
    return {name: unescape(value) for name, value in found}
