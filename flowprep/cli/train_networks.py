"""`flowprep train two-stream`, `i3d`, `idt` and `hal`, and the options that `select` shares with them."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from flowprep.cli import options as shared
from flowprep.cli.training import echo_progress, echo_result, run_options
from flowprep.printing import printable

if TYPE_CHECKING:
    from flowprep.train.workspace import Workspace

Options = TypeVar("Options")
_FILE = shared.ExistingPath(is_folder=False)
_COUNT = click.IntRange(1, 10**9)


def _choice(flag: str, *values: str, help: str) -> Callable[[Any], Any]:
    """The first value is the default."""
    kind = click.Choice(values, case_sensitive=False)
    return click.option(flag, type=kind, default=values[0], show_default=True, help=help)


_model_options = shared.together(
    run_options,
    _choice("--model-size", "full", "small", help="small suits a CPU, or a small data set."),
    click.option("--workers", type=click.IntRange(0, 256), metavar="N", help="Read N videos at once."),
)
_network_options = shared.together(
    click.option("--steps", type=_COUNT, metavar="N", help="A flow network's training steps.  [default: by size]"),
    click.option("--batch", type=click.IntRange(2, 4096), metavar="N", help="Its clips in a step."),
    click.option("--rate", type=click.FloatRange(1e-9, 10), metavar="R", help="Its first learning rate."),
    click.option("--flip/--no-flip", default=True, help="Mirror clips; not if left and right are different classes."),
    shared.device_option,
)
_flow_options = shared.together(
    click.option("--method", type=str.lower, metavar="NAME", help="[default: tvl1, or the store's only one]"),
    click.option("--gamma", "gammas", type=shared.NUMBERS, default="1", help="A model each; the first predicts."),
    shared.scale_option,
    click.option("--remove-dominant", is_flag=True, help="Subtract each field's median speed."),
)
_rgb_options = shared.together(
    click.option("--backbone", metavar="NAME_OR_DIR", help="The RGB model.  [default: X-CLIP, or DINOv2 if small]"),
    click.option("--features", type=_FILE, help="RGB features from any other network: .npz or .safetensors."),
)
_stride_option = click.option("--stride", type=int, default=1, metavar="N", help="Negative is backward.  [default: 1]")
_weights_option = click.option("--weights", type=_FILE, help="A pretrained I3D flow checkpoint to start from.")
selector_options = shared.together(
    _model_options,
    click.option("--method", "methods", type=shared.NAMES, help="[default: all of the store's]"),
    click.option("--stride", "strides", type=shared.INTEGERS, help="[default: the store's forward ones]"),
    click.option("--gamma", "gammas", type=shared.NUMBERS, help="[default: 0.1,0.5,1,5]"),
    shared.scale_option,
    _choice("--network", "i3d", "two-stream", help="The flow network."),
    click.option("--frozen", is_flag=True, help="Train the scoring network once, on stride 1, not per candidate."),
    click.option("--weights", type=_FILE, help="A pretrained I3D flow checkpoint. It scores without training."),
    _network_options,
)


def pick(kind: type[Options], options: dict[str, Any]) -> Options:
    """The dataclass `kind`, from those of a command's `options` that it has."""
    return kind(**{field.name: options[field.name] for field in dataclasses.fields(kind) if field.name in options})  # type: ignore[arg-type]


def workspace(options: dict[str, Any]) -> "Workspace":
    from flowprep.train.workspace import open_workspace

    names = ("store", "output", "group_by", "folds", "split", "seed", "overwrite", "device", "workers")
    return open_workspace(**{name: options[name] for name in names if name in options}, say=echo_progress)


def _echo_comparison(metrics: dict[str, Any], run: Path) -> None:
    for each in metrics["results"] if len(metrics["results"]) > 1 else ():
        change = f" ({100 * each['change']:+.1f} points)" if "change" in each else ""
        click.echo(printable(f"{each[each['metric']]:6.1%}  {each['name']}{change}"))
    echo_result(metrics, run)


def _train_network(options: dict[str, Any], with_rgb: bool) -> None:
    work = workspace(options)
    from flowprep.train.comparison import FlowOptions
    from flowprep.train.networks.recipe import NetworkOptions
    from flowprep.train.networks.training import train_flow_network
    from flowprep.train.rgb import RgbSource

    rgb = RgbSource.choose(options["model_size"], options["backbone"], options["features"]) if with_rgb else None
    metrics = train_flow_network(work, pick(NetworkOptions, options), pick(FlowOptions, options), rgb)
    _echo_comparison(metrics, work.folder)


@click.command("two-stream")
@shared.together(_model_options, _flow_options, _stride_option, _rgb_options, _network_options)
@click.option("--rgb/--no-rgb", default=True, help="--no-rgb trains the temporal stream alone.")
def two_stream(rgb: bool, **options: Any) -> None:
    """A temporal network on stacked flow, fused with an RGB stream.

    Give several gammas, such as 1,0.5,5, to compare original with corrected flow. Run it again to resume.
    """
    if not rgb and (options["backbone"] or options["features"]):
        raise click.UsageError("--no-rgb contradicts --backbone and --features")
    _train_network(options | {"network": "two-stream"}, rgb)


@click.command("i3d")
@shared.together(_model_options, _flow_options, _stride_option, _weights_option, _network_options)
def i3d(**options: Any) -> None:
    """The I3D flow network.

    Give several gammas, such as 1,0.5,5, to compare original with corrected flow. Run it again to resume.
    """
    _train_network(options | {"network": "i3d"}, with_rgb=False)


@click.command("idt")
@shared.together(_model_options, _flow_options)
def idt(**options: Any) -> None:
    """Dense trajectories with Fisher vectors.

    The store needs stride 1 and --rgb. Give several gammas, such as 1,0.5,5, to compare original with corrected
    flow. Run it again to resume.
    """
    work = workspace(options)
    from flowprep.train.comparison import FlowOptions
    from flowprep.train.idt.training import train_idt

    _echo_comparison(train_idt(work, pick(FlowOptions, options), options["model_size"]), work.folder)


@click.command("hal")
@shared.together(selector_options, _rgb_options)
@_choice("--variant", "best-flow", "stride-1", "best-stride", "corrected", "all", help="Which flow gives the targets.")
@click.option("--selection", type=click.Path(path_type=Path), metavar="RUN", help="Use this run of flowprep select.")
@click.option("--epochs", type=click.IntRange(1, 10**4), default=50, metavar="N", help="HAL's own.  [default: 50]")
@click.option("--width", type=click.IntRange(1, 8192), default=512, metavar="D", help="Of a stream.  [default: 512]")
@click.option("--alpha", type=click.FloatRange(0, 1e6), default=1.0, metavar="A", help="Its loss weight.  [default: 1]")
@_choice("--power-norm", "asinhe", "sigme", help="Of the streams' outputs and targets.")
def hal(selection: Path | None, **options: Any) -> None:
    """An RGB model that learns to predict flow features, so that testing needs no flow.

    It runs the stride and gamma selector first, unless --selection gives one. Run it again to resume.
    """
    work = workspace(options)
    from flowprep.train.hal.selector import SelectorOptions
    from flowprep.train.hal.training import HalOptions, train_hal
    from flowprep.train.networks.recipe import NetworkOptions
    from flowprep.train.rgb import RgbSource

    rgb = RgbSource.choose(options["model_size"], options["backbone"], options["features"])
    network, selector = pick(NetworkOptions, options), pick(SelectorOptions, options)
    _echo_comparison(train_hal(work, pick(HalOptions, options), rgb, network, selector, selection), work.folder)


commands = [two_stream, i3d, idt, hal]
