"""The console's pages and forms over bare HTTP: who may do what, and what bad input does."""

import re
from pathlib import Path

import pytest

import coordinator
from coordinator.server.auth import MOST_WRONG_TOKENS
from coordinator.server.console import context
from coordinator.server.console.context import PAGE_SIZE
from coordinator.server.console.dispatch import MOST_FLOW_BYTES, PAGES
from edge_sdk import Device
from tests.e2e.processes import until
from tests.hosting.fleet import served
from tests.hosting.visitor import hidden, signed_in
from tests.sensors import connections, write_log

pytestmark = pytest.mark.xdist_group("console")

MARKUP = '"><script>alert(1)</script>{{7*7}}'


@pytest.fixture(scope="module")
def fleet(trained):
    """With a request that is met, and a held model."""
    trained.local.enroll("leaver", into=trained.folder)
    trained.local.add_class(MARKUP)
    trained.local.forget(devices=["leaver"], reference=MARKUP)
    trained.local.train(hold=True)
    return trained


def log_of(fleet):
    return fleet.client("viewer").get("/api/v1/changes").json()["items"]


def test_every_page_as_a_stranger_and_a_viewer_and_every_form_from_elsewhere(fleet):
    stranger, before = fleet.client(), log_of(fleet)
    (viewer, viewers_proof), (operator, proof) = (signed_in(fleet, role) for role in fleet.tokens)
    for page in PAGES:
        method, path = page.route.replace(":id", "").format(name="shop", request=1).split()
        assert stranger.request(method, path).headers["location"].startswith("/sign-in"), path
        if method == "GET":
            for answer in (viewer.get(path), operator.get(path)):
                assert answer.status_code == 200, path
                assert "default-src 'none'" in answer.headers["content-security-policy"]
                assert "<script>" not in answer.text
            assert viewer.get(path).text.count('method="post"') <= 1, "only to sign out"
            continue
        refused = [
            viewer.post(path, data=viewers_proof),
            operator.post(path),
            operator.post(path, data=viewers_proof),
            operator.post(path, data=proof, headers={"Sec-Fetch-Site": "same-site"}),
            operator.post(path, data=proof, headers={"Origin": "https://elsewhere.invalid"}),
        ]
        assert {answer.status_code for answer in refused} == {403}, path
    assert operator.get("/api/v1/status").status_code == 401, "the API takes no cookie"
    assert log_of(fleet) == before
    assert "&lt;script&gt;alert(1)&lt;/script&gt;{{7*7}}" in viewer.get("/requests/1").text


@pytest.mark.parametrize(
    ("path", "form", "word"),
    [
        ("/sites/shop/remove", {"reference": MARKUP}, "shop"),
        ("/sites/shop/revoke", {}, "shop"),
        ("/sites/shop/ticket", {}, "shop"),
        ("/models/discard", {}, "run 2"),
        ("/models/promote", {}, "run 2"),
        ("/models/train", {"hold": "on"}, "run 2"),
        ("/sites/shop/pause", {}, "run 2"),
        ("/requests/class", {"label": "Flood"}, "Flood"),
        ("/requests/erase", {"addresses": "10.0.0.66"}, "10.0.0.66"),
        ("/requests/erase", {"until": "2020-01-01"}, "erase"),
    ],
)
def test_what_cannot_be_undone_waits_for_its_name(fleet, path, form, word):
    (operator, proof), before = signed_in(fleet, "operator"), log_of(fleet)

    asked = operator.post(path, data=proof | form)
    mistyped = operator.post(path, data=hidden(asked) | {"confirm": "yes"})

    assert (asked.status_code, mistyped.status_code) == (200, 400)
    assert f"type <code>{word}</code>" in asked.text
    assert form.items() <= hidden(mistyped).items()
    assert log_of(fleet) == before


@pytest.mark.parametrize(
    ("path", "form", "status", "words"),
    [
        ("/sites/enrol", {"names": MARKUP}, 400, "cannot name a device"),
        ("/sites/enrol", {"names": "shop"}, 409, "has joined already"),
        ("/sites/enrol", {"names": "a " * 51}, 400, "1 to 50 names"),
        ("/sites/enrol", {"names": "a" * 70_000}, 413, "send less"),
        ("/sites/enrol", dict.fromkeys(map(str, range(40)), ""), 400, "many fields"),
        ("/sites/nobody/pause", {}, 404, "no device"),
        ("/orders/limit", {"rows": "5"}, 400, "choose a group"),
        ("/orders/limit", {"whom": "*", "keep_days": "-1"}, 400, "keep days as a whole number"),
        ("/orders/limit", {"whom": "nowhere", "rows": "5"}, 404, "Sites shows them"),
        ("/orders/silence", {"whom": "*", "address": MARKUP}, 400, "&lt;script&gt;"),
        ("/orders/label", {"site": "shop", "finding": "7", "label": "Scan"}, 400, "is no id"),
        ("/acknowledge", {"kind": "offline"}, 404, "no such concern"),
        ("/models/schedule", {"every": "10ms"}, 400, "is not a period"),
        ("/requests/erase", {"addresses": "1" * 2000}, 400, "too long a text"),
        ("/requests/erase", {"until": "2020-01-01", "keep_out": "on"}, 400, "refusing future"),
        ("/sites/shop/resume", {}, 409, "not paused"),
        ("/sites/shop/remove", {"reference": "a\nb"}, 400, "reference"),
        ("/models/train", {"rounds": "many"}, 400, "rounds"),
        ("/models/train", {"rounds": "10001", "confirm": "run 2"}, 400, "1 to 10,000 rounds"),
        ("/requests/erase", {}, 400, "address"),
        ("/requests/erase", {"addresses": "10.0.0"}, 400, 'value="10.0.0"'),
        ("/requests/erase", {"since": MARKUP}, 400, "&lt;script&gt;"),
        ("/requests/class", {"label": ""}, 404, "class"),
        (f"/requests/{2**64}/retry", {}, 404, "no request"),
        ("/investigate/blame", {}, 400, "aste some flows"),
        ("/investigate/blame", {"pasted": "</textarea>a,b\n1,2"}, 400, "&lt;/textarea&gt;"),
        ("/investigate/blame", {"pasted": "a" * (MOST_FLOW_BYTES + 1)}, 400, "at most 4 MiB"),
        ("/investigate/trial", {"device": "shop", "carried": "é"}, 400, "aste some flows"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_form_is_explained_and_changes_nothing(fleet, path, form, status, words):
    (operator, proof), before = signed_in(fleet, "operator"), log_of(fleet)

    answer = operator.post(path, data=proof | form)

    assert answer.status_code == status
    assert words in answer.text
    assert "<script>" not in answer.text
    assert not re.search("--|`|<code>rescind [^e]", re.search('id="error".*', answer.text)[0])
    assert log_of(fleet) == before


def test_a_form_that_is_sent_twice_makes_one_change(fleet):
    operator, _ = signed_in(fleet, "operator")
    form, before = hidden(operator.get("/sites")), len(log_of(fleet))

    answers = [
        operator.post("/sites/enrol", data=form | {"names": n}) for n in ("one", "one", "two")
    ]

    assert [".ticket" in answer.text for answer in answers] == [True, False, True]
    assert "There is a ticket already for one" in answers[1].text
    assert len(log_of(fleet)) == before + 2


def test_a_long_list_comes_in_pages_and_follows_changes_from_elsewhere(fleet):
    viewer, _ = signed_in(fleet, "viewer")
    fleet.local.enroll(*(f"extra-{n:02}" for n in range(PAGE_SIZE + 3)), into=fleet.folder)

    def listed(page):
        return viewer.get("/sites", params={"name": "EXTRA", "page": page}).text.count(">extra-")

    until(lambda: listed(1), "the new sites")
    pages = (1, 2, "9" * 5000, "-1", "²")
    assert list(map(listed, pages)) == [PAGE_SIZE, 3, 3, PAGE_SIZE, PAGE_SIZE]


def test_a_session_ends_with_its_token_or_by_signing_out(fleet):
    (revoked, _), (leaving, proof) = (
        signed_in(fleet, token) for token in (fleet.token("temp", "viewer"), "viewer")
    )
    cookies = dict(leaving.cookies)

    fleet.shell.run("rescind token revoke temp --dir fleet")
    leaving.post("/sign-out", data=proof)

    assert revoked.get("/").url.path == "/sign-in"
    assert fleet.client(cookies=cookies).get("/").is_redirect


@pytest.mark.parametrize(
    ("asked", "reached"),
    [("/sites/shop", "/sites/shop"), ("//elsewhere.invalid", "/"), ("/\\elsewhere.invalid", "/")],
)
def test_signing_in_leads_only_to_a_page_of_the_console(fleet, asked, reached):
    form = {"token": fleet.tokens["viewer"]}
    answer = fleet.client().post("/sign-in", params={"next": asked}, data=form)
    assert answer.headers["location"] == reached


def test_behind_a_proxy_the_cookie_needs_tls_and_guessing_is_cut_short(tmp_path):
    def sign_in(token, address, **headers):
        headers["X-Forwarded-For"] = address
        return fleet.client().post("/sign-in", data={"token": token}, headers=headers)

    with served(tmp_path, "--behind-proxy") as fleet:
        token = fleet.tokens["viewer"]
        guesses = [sign_in(f"guess {n}", "192.0.2.1") for n in range(MOST_WRONG_TOKENS + 1)]
        assert [guess.status_code for guess in guesses] == [401] * MOST_WRONG_TOKENS + [429]
        assert sign_in(token, "192.0.2.2", Origin="https://elsewhere.invalid").status_code == 403
        cookie = sign_in(token, "192.0.2.2").headers["set-cookie"]

    assert {"HttpOnly", "Secure", "SameSite=lax"} <= set(cookie.split("; "))
    assert token not in cookie


def test_a_site_shows_the_alerts_that_it_shares(fleet):
    viewer, shop = signed_in(fleet, "viewer")[0], Device(fleet.folder / "shop")
    assert "--share-alerts" in viewer.get("/sites/shop").text

    shop.limit(share_alerts=True)
    scans = write_log(fleet.folder / "seen.log", connections(7, "Scan", first=5000))
    assert [found.label for found in shop.detect(scans)] == ["Scan"] * 7
    shop.add(write_log(fleet.folder / "more.log", connections(1, "Benign")), label="Benign")

    until(fleet.local.alerts, "the counts, which go along with other news")
    assert '>Scan</th><td class="number">7</td>' in viewer.get("/sites/shop").text
    assert 'id="alerts"' not in viewer.get("/sites/office").text


def test_an_answer_is_kept_for_its_own_session_alone(fleet):
    (operator, proof), (other, _) = (signed_in(fleet, "operator") for _ in range(2))
    answer = operator.post("/sites/enrol", data=proof | {"names": "kept"})

    assert "kept.ticket" in operator.get(answer.url).text
    assert other.get(answer.url).status_code == 410
    assert fleet.client().get(answer.url).is_redirect


def test_the_words_that_are_translated_for_the_console_are_still_the_shells():
    root = Path(coordinator.__file__).parent.parent
    files = [
        f for part in ("coordinator", "protocol", "edge_sdk") for f in (root / part).rglob("*.py")
    ]
    source = "".join(file.read_text() for file in files if "console" not in file.parts)

    assert [words for words in context.SHELLS_WORDS if words not in source] == []
