"""A report as plain text."""

from collections.abc import Sequence

from outrider.bench.projection import RoundCost
from outrider.bench.race import PLAIN, SPECULATIVE
from outrider.bench.report import Comparison, Figures, Report, Setup, ratio
from outrider.machine import format_size
from outrider.text.terminal import counted

_MOST_POSITIONS = 10  # deeper ones are too rare to say much, and are in the JSON
_QUIET_CORES = 0.1


def render(report: Report) -> str:
    groups = [heading(report.setup), _overall(report.overall), _categories(report)]
    groups += [_acceptance(report), _passes(report), _verdicts(report)]
    return "\n\n".join(filter(None, groups))


def render_rounds(setup: Setup, costs: Sequence[RoundCost]) -> str:
    rows = [["draft tokens", "a round", "plain steps", "projected tokens", "projected speed-up"]]
    for cost in costs:
        measured = [str(cost.draft_tokens), f"{1000 * cost.seconds:.1f} ms", f"{cost.plain_steps:.2f}"]
        projected = [_shown(cost.projected_tokens_per_round, "{:.2f}"), _shown(cost.projected_speed_up, "{:.2f}x")]
        rows.append(measured + projected)
    columns = 3 if costs[0].projected_speed_up is None else None
    return f"{heading(setup)}, random weights\n\n{_aligned([row[:columns] for row in rows])}"


def heading(setup: Setup) -> str:
    sampling = f"temperature {setup.temperature:g}, seed {setup.seed}" if setup.temperature else "greedy"
    return (
        f"{setup.model}, {setup.precision}, drafter {setup.drafter}\n"
        f"{setup.processor}, {setup.backend} {setup.kernels}, {counted(setup.threads, 'thread')}, "
        f"{sampling}, {counted(setup.runs, 'run')}"
    )


def _overall(overall: Comparison) -> str:
    plain = overall.contenders[PLAIN].tokens_per_second
    title = counted(overall.prompts, "prompt")
    rows = [[title, "tokens/s", "spread", "vs plain", "a round", "tokens", "first token", "total"]]
    for name, own in overall.contenders.items():
        rows.append(
            [
                name,
                _shown(own.tokens_per_second, "{:.1f}"),
                _spread(own),
                _shown(ratio(own.tokens_per_second, plain), "{:.2f}x"),
                _shown(own.tokens_per_round, "{:.2f}"),
                f"{own.tokens:.0f}",
                f"{own.first_token_seconds:.3f} s",
                f"{own.total_seconds:.2f} s",
            ]
        )
    return _aligned(rows)


def _categories(report: Report) -> str:
    if len(report.categories) < 2:
        return ""
    rows = [["tokens/s", "plain", "spread", "speculative", "spread", "speed-up", "with prefill", "a round"]]
    rows[0] += ["best rival", "vs that"] if report.overall.best_rival else []
    for category, own in report.categories.items():
        row = [" ".join(category.split())[:24]]
        for name in (PLAIN, SPECULATIVE):
            row += [_shown(own.contenders[name].tokens_per_second, "{:.1f}"), _spread(own.contenders[name])]
        row += [_shown(own.speed_up, "{:.2f}x"), _shown(own.whole_speed_up, "{:.2f}x")]
        row.append(_shown(own.contenders[SPECULATIVE].tokens_per_round, "{:.2f}"))
        if own.best_rival:
            row.append(_shown(own.contenders[own.best_rival].tokens_per_second, "{:.1f}"))
            row.append(_shown(own.against_best_rival, "{:.2f}x"))
        rows.append(row)
    return _aligned(rows)


def _acceptance(report: Report) -> str:
    if not (shown := report.acceptance[:_MOST_POSITIONS]):
        return "Nothing was drafted."
    return _aligned(
        [
            ["Draft position", *(str(entry.position) for entry in shown)],
            ["times reached", *(str(entry.reached) for entry in shown)],
            ["then accepted", *(f"{entry.rate:.0%}" for entry in shown)],
        ]
    )


def _passes(report: Report) -> str:
    costs = report.pass_seconds
    return _aligned(
        [
            ["Rows in a pass", *map(str, costs)],
            ["milliseconds", *(f"{1000 * seconds:.1f}" for seconds in costs.values())],
            ["vs one row", *(f"{seconds / costs[1]:.2f}" for seconds in costs.values())],
        ]
    )


def _verdicts(report: Report) -> str:
    lines = []
    if (bandwidth := report.bandwidth) and bandwidth.plain_share:
        lines.append(
            f"Plain decoding reads {format_size(bandwidth.bytes_per_pass)} a token: {bandwidth.plain_share:.0%} "
            f"of the measured read bandwidth, {format_size(bandwidth.bytes_per_second)}/s."
        )
    if against := report.overall.against_best_rival:
        lines.append(f"Speculative decoding is {against:.2f}x as fast as the best rival, {report.overall.best_rival}.")
    if whole := report.overall.whole_speed_up:
        against = report.overall.whole_against_best_rival
        rival = f", and {against:.2f}x as fast as the best rival" if against else ""
        lines.append(f"Whole requests, prefill included, are {whole:.2f}x as fast as plain ones{rival}.")
    if report.outside_load > _QUIET_CORES:
        lines.append(f"Other programs took {report.outside_load:.1f} cores meanwhile, which can skew these figures.")
    if report.identical:
        lines.append("Token ids and log-probabilities are identical with and without the drafter.")
    else:
        lines.append(f"Token ids or log-probabilities DIFFER on lines {', '.join(map(str, report.differing_lines))}.")
        if report.setup.backend != "native":
            lines.append("Only the native back end promises the same bits.")
    return "\n".join(lines)


def _spread(figures: Figures) -> str:
    return "{:.1f}-{:.1f}".format(*spread) if (spread := figures.spread()) else "-"


def _shown(value: float | None, form: str) -> str:
    return "-" if value is None else form.format(value)


def _aligned(rows: Sequence[Sequence[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([label.ljust(first), *map(str.rjust, cells, widths)]) for label, *cells in rows)
