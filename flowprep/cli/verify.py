from pathlib import Path

import click

from flowprep.cli import options as shared


@click.command("verify")
@shared.store_argument
@click.option("--compact", is_flag=True, help="Also free the space of superseded stacks.")
def command(store: Path, compact: bool) -> int:
    """Read a store back and set damaged shards aside.

    Run the extract command again afterwards: it computes what they held.
    """
    from rich.console import Console
    from rich.progress import Progress

    from flowprep.cli.text import echo_some
    from flowprep.store import maintenance
    from flowprep.units import format_bytes

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Reading shards")
        result = maintenance.verify(store, lambda done, total: bar.update(task, completed=done, total=total))
    echo_some([f"Damaged: {shard}: {reason}" for shard, reason in sorted(result.damaged.items())])
    if result.damaged:
        click.echo(f"They are now in {store / maintenance.DAMAGED}; run extract again to replace them")
    if compact:
        click.echo(f"Freed {format_bytes(max(0, maintenance.compact(store)))}")
    click.echo(
        f"{result.shards:,} shards checked, {len(result.damaged):,} damaged; {result.items:,} fields and frames read"
    )
    return 1 if result.damaged else 0
