"""The report, for people."""

from collections.abc import Mapping
from typing import Any

from outrider.inspection.report import Acceptance, Report, Tried
from outrider.machine import format_size
from outrider.system import command_line
from outrider.text.terminal import counted


def render(report: Report) -> str:
    groups = [_facts("Target", report.target), _facts("Drafter", report.drafter)]
    if report.load_error:
        groups.append(f"As given, the drafter does not load: {report.load_error}")
    groups.append(_acceptance(report))
    if report.tried:
        groups.append("\n".join([f"{'Tried':<36}Change in expected tokens a round", *map(_tried, report.tried)]))
    return "\n\n".join([*groups, _advice(report)])


def _facts(title: str, facts: Mapping[str, Any]) -> str:
    lines = [f"{title:<22}{facts['name']}"]
    for key, value in facts.items():
        if key == "weight_bytes":
            key, value = "weights", format_size(value)
        elif key == "taps":
            value = f"{','.join(map(str, value))} (the stream after that many layers)"
        elif isinstance(value, bool | float):
            value = str(value).lower().removesuffix(".0")
        if key != "name":
            lines.append(f"  {key:<20}{value}")
    return "\n".join(lines)


def _acceptance(report: Report) -> str:
    def row(label: str, acceptance: Acceptance) -> str:
        shares = "".join(f"{'-' if share is None else f'{share:.0%}':>6}" for share in acceptance.by_position)
        return f"  {label:<20}{shares}{acceptance.tokens_per_round:>16.2f}{acceptance.rounds:>8}"

    positions = "".join(f"{position + 1:>6}" for position in range(report.draft_tokens))
    rows = {"as given": report.acceptance, "with the option": report.mended_acceptance}
    return "\n".join(
        [
            f"Acceptance on {counted(report.prompts, 'prompt')}, greedy",
            f"  {'position':<20}{positions}  tokens a round  rounds",
            *(row(label, acceptance) for label, acceptance in rows.items() if acceptance),
        ]
    )


def _tried(tried: Tried) -> str:
    outcome = "does not load" if tried.gain is None else f"{tried.gain:+7.1%} +/- {tried.error:.1%}"
    return f"  {tried.option:<33} {outcome}"


def _advice(report: Report) -> str:
    options = " ".join(f"--drafter-option {option}" for option in report.mend)
    train = command_line(["outrider", "train", "--model", report.target["name"], "--output", "DIR"])
    if report.verdict == "mended":
        return f"The drafter's settings do not fit this target. To mend them, add:\n  {options}"
    if report.drafter["kind"] == "n-gram":
        return f"N-gram drafting fits any model, but helps only where text repeats. For other text:\n  {train}"
    if report.drafter["kind"] == "recycle":
        return f"recycle fits any model, and does better in use, where it also has the logits. For more:\n  {train}"
    if report.verdict == "fits":
        if report.tried:
            return "The drafter fits: no other setting was measurably better."
        return "The drafter fits." + (" --search looks for smaller losses." if "rope_theta" in report.drafter else "")
    if options:
        finding = f"This helps, but acceptance stays poor:\n  {options}\n"
    else:
        finding = "Acceptance is poor" + (", and none of the usual suspects helped. " if report.tried else ". ")
    return (
        f"{finding}Check that the drafter was made for this very model, and give --prompts like those that you will "
        f"use. Otherwise choose another drafter, or train one:\n  {train}"
    )
