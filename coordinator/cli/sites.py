"""Print the sites' scores."""

from coordinator.site_reports import EvaluationReport, SiteReport
from coordinator.terminal import print_table
from coordinator.wording import abridged, percentages
from edge_sdk.common.cli.shell import say

MOST_SHOWN = 20


def describe_evaluation(found: EvaluationReport, *, in_full: bool) -> None:
    if found.overall and found.overall.candidate:
        say(f"Model {found.model} in service > the held model of run {found.held_run}")
    if found.overall:
        shown = found.sites if in_full else found.sites[:MOST_SHOWN]
        print_sites([*shown, *[found.overall] * (len(found.sites) > 1)], recalls=in_full)
        if hidden := len(found.sites) - len(shown):
            say(f"And {hidden:,} better sites; `rescind evaluate` lists all.")
    say(found.basis)
    if found.unjudged and (found.overall or in_full):
        say(f"Not judged: {abridged([f'{n} ({why})' for n, why in found.unjudged.items()])}")
    if found.thin_classes:
        thin = [f"{name} ({rows})" for name, rows in found.thin_classes.items()]
        say(f"WARNING: too few distinct rows to judge {abridged(thin)}")


def print_sites(sites: list[SiteReport], *, recalls: bool) -> None:
    def line(site: SiteReport) -> list[str]:
        models = [site.in_service, *filter(None, [site.candidate])]
        by_class = (
            f"{name} {percentages([each.recalls[name] for each in models])} of {rows:,}"
            for name, rows in site.class_rows.items()
        )
        return [
            site.name,
            f"{site.rows:,}",
            percentages([each.detected for each in models]),
            percentages([each.false_alarms for each in models]),
            *([_corrected(site)] if with_corrections else []),
            *[", ".join(by_class)] * recalls,
        ]

    columns = ["Site", "Rows judged", "Attacks detected", "False alarms"]
    if with_corrections := any(site.corrected for site in sites):
        columns.append("With its correction")
    if recalls:
        columns.append("Recall")
    print_table(columns, map(line, sites))
    for site in sites:
        if site.losses:
            say(f"CLEARLY WORSE at {site.name}: {'; '.join(site.losses)}")


def _corrected(site: SiteReport) -> str:
    if not (own := site.corrected):
        return ""
    figures = ((own.detected, "detected"), (own.false_alarms, "false alarms"))
    return ", ".join(f"{percentages([x])} {name}" for x, name in figures if x is not None)
