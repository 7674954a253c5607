"""How each site is doing, and what to do about it."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from coordinator.reports import DeviceReport, FleetReport
from coordinator.site_reports import SiteReport

Tone = Literal["bad", "unsure", "good", "quiet"]

_ORDER = ("bad", "unsure", "good", "quiet")
_WARNINGS = {"disagreement": "Disagrees", "jump": "Rows jumped"}
_MOST_WARNINGS = 3


@dataclass(frozen=True)
class Sign:
    tone: Tone
    word: str
    advice: str = ""


@dataclass(frozen=True)
class Site:
    device: DeviceReport
    scores: SiteReport | None
    signs: list[Sign]  # the gravest first

    @property
    def name(self) -> str:
        return self.device.name

    @property
    def standing(self) -> Sign:
        return _standing(self.device)


GROUPS: dict[str, Callable[[Site], bool]] = {
    "all": lambda _: True,
    "attention": lambda site: site.signs[0].tone in ("bad", "unsure"),
    "online": lambda site: site.device.online,
    "paused": lambda site: site.device.paused,
    "invited": lambda site: site.device.state == "invited",
    "removed": lambda site: site.device.state == "removed",
}


def sites_of(fleet: FleetReport, devices: list[DeviceReport]) -> list[Site]:
    """Those that need attention first."""
    scores = {site.name: site for site in fleet.evaluation.sites} if fleet.evaluation else {}
    old, outside = set(fleet.old_agents), set(fleet.not_in_model)

    warnings = defaultdict[str, list[Sign]](list)
    for warning in fleet.warnings:
        for name in warning.sites:
            warnings[name].append(Sign("unsure", _WARNINGS[warning.kind], warning.text))

    def site(device: DeviceReport) -> Site:
        name, judged = device.name, scores.get(device.name)
        signs = [
            *_troubles(device, judged, fleet),
            _standing(device),
            *warnings[name][:_MOST_WARNINGS],
        ]
        if name in old:
            signs.append(Sign("unsure", "Old agent", "It counts as offline until you upgrade it."))
        if name in outside and not device.paused:
            signs.append(
                Sign("quiet", "Not in the model", "The next run will learn from its rows.")
            )
        return Site(device, judged, sorted(signs, key=lambda sign: _ORDER.index(sign.tone)))

    return sorted(map(site, devices), key=lambda site: _ORDER.index(site.signs[0].tone))


def _standing(device: DeviceReport) -> Sign:
    if device.state == "removed":
        return Sign("quiet", "Removed")
    if device.state == "leaving":
        return Sign("unsure", "Leaving", "A request to remove it is open.")
    if device.revoked:
        return Sign("unsure", "Revoked", "What it taught stays in the model until you remove it.")
    if device.state == "invited":
        return Sign(
            "quiet", "Invited", "It has yet to join: run `rescind-edge join` with its ticket."
        )
    if device.paused:
        return Sign("unsure", "Paused", "It takes no part in training. Resume it, or remove it.")
    if device.online and not device.rows:
        return Sign("good", "Online", "It detects, but has no rows to teach: `rescind-edge add`.")
    return Sign("good", "Online") if device.online else Sign("quiet", "Offline")


def _troubles(
    device: DeviceReport, scores: SiteReport | None, fleet: FleetReport
) -> Iterator[Sign]:
    if agents := fleet.twins.get(device.name):
        claim = f"{' and '.join(agents)} both claim this name. Enrol one under another."
        yield Sign("bad", "Cloned", claim)
    if device.late:
        yield Sign("bad", "Silent", "Not heard for over an hour. Run `rescind-edge doctor` there.")
    if scores and scores.losses:
        yield Sign("unsure", "Held model is worse", f"With it, {'; '.join(scores.losses)}.")
    if device.hindrance and device.online:
        yield Sign("unsure", "Not training", f"It says: {device.hindrance}.")
    if device.awaited:
        next_step = "Erase its disk yourself." if device.revoked else ""
        if not (device.revoked or device.online):
            next_step = "It can once it is online again."
        advice = f"It has yet to confirm {device.awaited}. {next_step}".strip()
        yield Sign("unsure", "Unconfirmed", advice)
