from pathlib import Path
from typing import Any

import click

from flowprep.cli import options as shared


@click.command("show")
@shared.store_argument
@click.argument("video")
@click.option("-o", "--output", required=True, metavar="FILE", help="A .png or .jpg sheet, or an .mp4 video.")
@click.option("--stride", "strides", type=shared.INTEGERS, help="One row each.  [default: those stored]")
@click.option("--gamma", "gammas", type=shared.NUMBERS, help="One column each.  [default: those stored, or 0.5,1,5]")
@click.option("--method", type=str.lower, metavar="NAME", help="[default: the store's only one, or tvl1]")
@shared.scale_option
@click.option("--occlusion/--no-occlusion", default=None, help="[default: drawn if both directions are stored]")
@click.option("--frame", type=int, metavar="N", help="The sheet's frame, from 0.  [default: the middle]")
@click.option("--tile", type=int, default=240, show_default=True, metavar="PX", help="Each picture's longer side.")
@click.option("--overwrite", is_flag=True, help="Replace FILE even if it is not an earlier sheet.")
def command(store: Path, video: str, output: str, **options: Any) -> None:
    """Draw a video's flow at each stride and gamma.

    VIDEO is a key such as golf/a.avi; any part of it, or the file's path, will do if only one video fits.
    """
    from flowprep.cli.text import echo_problems
    from flowprep.plots.showing import show
    from flowprep.printing import printable
    from flowprep.store import Store
    from flowprep.store.keys import describe_stacks

    opened = Store(store)
    echo_problems(opened.problems)
    derived = show(opened, video, output, **options)
    if derived:
        click.echo(f"Marked as derived from the stored, rounded flow: {describe_stacks(derived)}")
    click.echo(printable(f"Wrote {output}"))
