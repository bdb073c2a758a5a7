import json
from pathlib import Path
from typing import Any

import click

from flowprep.cli import options as shared
from flowprep.cli.text import printable
from flowprep.cli.training import needing_train_extra


@click.command("predict")
@click.argument("run", type=click.Path(path_type=Path))
@click.argument("video", type=click.Path(path_type=Path))
@click.option("-o", "--output", type=click.Path(path_type=Path), metavar="FILE.mp4", help="Write the video annotated.")
@click.option("--overwrite", is_flag=True, help="Replace that file if it exists.")
@click.option("--top", type=click.IntRange(1), default=1, metavar="N", help="Print the N likeliest.  [default: 1]")
@click.option("--json", "as_json", is_flag=True, help="Print every class's probability, as JSON.")
@click.option("--features", metavar="FILE", help="The video's RGB features, for a run that was trained with a file.")
@shared.device_option
def command(run: Path, video: Path, output: Path | None, top: int, as_json: bool, **options: Any) -> None:
    """Label a video with a trained run.

    Prints the label and its probability. The training store's frame size, rate and flow settings are applied.
    """
    with needing_train_extra():
        from flowprep.train.prediction import predict

        probabilities = predict(run, video, output, **options)
    if as_json:
        click.echo(json.dumps(probabilities))
        return
    if not probabilities:
        click.echo("no motion")
    for label in list(probabilities)[:top]:
        click.echo(f"{printable(label)} {probabilities[label]:.3f}")
