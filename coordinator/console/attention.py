"""The fleet's concerns as things to do, each with a link to where it is done."""

from dataclasses import dataclass

from coordinator.console.health import Tone
from coordinator.console.overview import Overview
from coordinator.web.concerns import Topic, concerns

_NEXT_STEPS: dict[Topic, tuple[str, str]] = {
    "service": ("", ""),
    "requests": ("See the requests", "/requests"),
    "sites": ("See the sites", "/sites?show=attention"),
    "held": ("Compare the models", "/models"),
    "training": ("Go to training", "/models#train"),
    "warning": ("See the sites", "/sites?show=attention"),
}
_MOST_NAMES = 5


@dataclass(frozen=True)
class Task:
    tone: Tone
    text: str
    label: str = ""  # of the link, if there is one
    link: str = ""


def tasks(overview: Overview) -> list[Task]:
    """Of the last run's warnings only the first is told, since each site's page has its own."""
    every = concerns(overview.fleet, _MOST_NAMES)
    found = [
        Task("bad" if each.is_grave else "unsure", each.text, *_NEXT_STEPS[each.topic])
        for each in every
        if each.topic != "warning" and (overview.sites or each.is_grave)
    ]
    if warnings := overview.fleet.warnings:
        others = f" It is one of {len(warnings):,} warnings." * (len(warnings) > 1)
        found.append(Task("unsure", warnings[0].text + others, *_NEXT_STEPS["warning"]))
    return found
