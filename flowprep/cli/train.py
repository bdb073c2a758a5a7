from importlib import import_module
from importlib.util import find_spec

import click

from flowprep.cli.training import needing_train_extra


@click.group("train")
@click.pass_context
def command(context: click.Context) -> None:
    """Train and evaluate a model on a store."""
    context.with_resource(needing_train_extra())


if find_spec("flowprep.cli.train_networks"):
    for each in import_module("flowprep.cli.train_networks").commands:
        command.add_command(each)
