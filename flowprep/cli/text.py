"""Printing for people: progress on stderr, results on stdout."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from flowprep.units import format_bytes, format_seconds

if TYPE_CHECKING:
    from flowprep.pipeline.extraction import Report

_MOST_LINES = 20


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a file's name cannot drive the terminal."""
    return re.sub(r"[\x00-\x08\x0a-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)


def echo_some(lines: Sequence[str], more: str = "", *, err: bool = False) -> None:
    for line in lines[:_MOST_LINES]:
        click.echo(printable(line), err=err)
    if len(lines) > _MOST_LINES:
        click.echo(f"... and {len(lines) - _MOST_LINES:,} more{more}", err=err)


def echo_report(report: "Report") -> None:
    echo_some([f"Note: {note}" for note in report.notes])
    for stride, count in report.dropped_strides.items():
        click.echo(f"Stride {stride} dropped for {count:,} video{'s' * (count > 1)} too short for it")
    failures = [f"Failed: {failure.key}: {failure.reason}" for failure in report.failures]
    echo_some(failures, "; `flowprep info --failed` lists a store's failures")
    rate = f" ({report.pairs / report.seconds:,.0f} pairs/s)" if report.pairs else ""
    size = f"; {format_bytes(report.store_bytes)} on disk" if report.store_bytes else ""
    click.echo(
        f"{report.done:,} done, {report.skipped:,} skipped, {report.failed:,} failed; "
        f"{report.pairs:,} pairs in {format_seconds(report.seconds)}{rate}{size}"
    )
