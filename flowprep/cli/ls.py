import csv
import json
import re
import sys
from pathlib import Path
from typing import Any

import click

from flowprep.cli import options as shared
from flowprep.cli.text import echo_problems
from flowprep.printing import printable


@click.command("ls")
@shared.store_argument
@click.argument("patterns", nargs=-1, metavar="[PATTERN]...")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV, for a spreadsheet.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every name exactly as it is.")
def command(store: Path, patterns: tuple[str, ...], as_csv: bool, as_json: bool) -> None:
    """List a store's videos, with their motion in pixels a field and their cuts.

    A PATTERN is a key, a folder of keys, or a quoted pattern such as '*/a_*.avi'.
    """
    from flowprep.manage.listing import COLUMNS, ls
    from flowprep.store import Store

    if as_csv and as_json:
        raise click.UsageError("--csv and --json contradict each other; give one")
    opened = Store(store)
    echo_problems(opened.problems)
    rows = ls(opened, patterns or None)
    if as_json:
        click.echo(json.dumps(rows, indent=1))
    elif as_csv:
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow(COLUMNS)
        writer.writerows(map(_cell, row.values()) for row in rows)
    else:
        click.echo("\n".join(_table(rows)))


def _cell(value: Any) -> Any:
    """Text that a spreadsheet would take for a formula gets an apostrophe; after a semicolon too, where some split."""
    if not isinstance(value, str):
        return value
    return re.sub(r"(^|[;\t]\s*)(?=[\s\"]*[=+\-@])", r"\1'", printable(value))


def _table(rows: list[dict[str, Any]]) -> list[str]:
    lines = [("key", "label", "split", "frames", "fps", "size", "motion", "cuts", "notes")]
    for row in rows:
        key, label, split, notes = (printable(row[name]) for name in ("key", "label", "split", "notes"))
        size = f"{row['width']}x{row['height']}"
        motion = "" if row["motion_px"] is None else f"{row['motion_px']:.2f}"
        cuts = "" if row["cuts"] is None else str(row["cuts"])
        lines.append((key, label, split, str(row["frames"]), f"{row['fps']:.4g}", size, motion, cuts, notes))
    widths = [max(map(len, column)) for column in zip(*lines)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
