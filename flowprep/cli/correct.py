from pathlib import Path

import click

from flowprep.cli import options as shared


@click.command("correct")
@shared.store_argument
@click.option("--gamma", "gammas", type=shared.NUMBERS, required=True, help="One stack each.")
@shared.scale_option
@click.option("--remove-dominant", is_flag=True, help="Subtract each field's median speed.")
def command(store: Path, gammas: list[float], scale: float | None, remove_dominant: bool) -> None:
    """Add corrected stacks from stored flow, without the videos."""
    from flowprep.cli.text import echo_report
    from flowprep.pipeline.progress import ProgressBar
    from flowprep.pipeline.recorrect import add_corrections
    from flowprep.store.summary import size_on_disk

    with ProgressBar() as bar:
        report = add_corrections(store, gammas, scale, remove_dominant, bar)
    report.store_bytes = size_on_disk(store)
    echo_report(report)
