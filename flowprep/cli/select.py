from typing import Any

import click

from flowprep.cli.train_networks import pick, selector_options, workspace
from flowprep.cli.training import needing_train_extra
from flowprep.printing import printable


@click.command("select")
@selector_options
def command(**options: Any) -> None:
    """Choose the best method, stride and gamma for each training video.

    Each split or fold gets its own selection, from its training videos only. Run it again to resume.
    """
    with needing_train_extra():
        work = workspace(options)
        from flowprep.train.hal.records import key_of
        from flowprep.train.hal.selector import SelectorOptions, select
        from flowprep.train.networks.recipe import NetworkOptions
        from flowprep.train.runs import REPORT_FILE

        metrics = select(work, pick(NetworkOptions, options), pick(SelectorOptions, options))
    for split in metrics["splits"]:
        click.echo(printable(f"Split {split['name']}: the best for all videos is {key_of(split['best'])}"))
    click.echo(printable(f"See {work.folder / REPORT_FILE}"))
