from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from flowprep.cli import options as shared
from flowprep.cli.training import echo_progress, echo_result, needing_train_extra, run_options


@click.group("train")
@click.pass_context
def command(context: click.Context) -> None:
    """Train and evaluate a model on a store."""
    context.with_resource(needing_train_extra())


@command.command("mhi")
@run_options
@click.option(
    "--recipe",
    type=click.Choice(["default", "classic"], case_sensitive=False),
    default="default",
    help="classic is a random forest on the moments of the frame-difference MHI at tau 20.",
)
@click.option("--source", "sources", type=shared.NAMES, help="What shows motion: frames, flow, steady or both.")
@click.option("--method", type=str.lower, metavar="NAME", help="Whose flow to use.  [default: tvl1, or the store's]")
@click.option("--gamma", "gammas", type=shared.NUMBERS, help="The flow's correction.  [default: those stored]")
@click.option("--theta", "thetas", type=shared.NUMBERS, metavar="PX,...", help="The least corrected flow that moves.")
@click.option("--tau", "taus", type=shared.INTEGERS, help="A template's length in frames.  [default: 20,10,30]")
@click.option("--features", type=shared.NAMES, help="centred, or mhi|mei|both : mu|eta|mu+eta|hu, as in mei:hu.")
@click.option("--classifier", "classifiers", type=shared.NAMES, help="svm, forest or knn.")
@click.option("--mirror/--no-mirror", default=None, help="Also train on flipped copies.  [default: try both]")
def mhi(store: Path, output: Path, **options: Any) -> None:
    """Motion history images, a quick baseline for the CPU.

    Where a setting has several values, the best on validation data is taken.
    """
    from flowprep.train.mhi.training import train_mhi

    echo_result(train_mhi(store, output, say=echo_progress, **options), output)


if find_spec("flowprep.cli.train_networks"):
    for each in import_module("flowprep.cli.train_networks").commands:
        command.add_command(each)
