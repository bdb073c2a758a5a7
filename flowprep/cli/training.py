"""What the commands that train, select and predict share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from flowprep.cli import options as shared
from flowprep.errors import FlowprepError
from flowprep.printing import printable

_TRAIN_EXTRA = ("joblib", "matplotlib", "safetensors", "sklearn", "threadpoolctl", "torch", "transformers")


def run_options(command: shared.Command) -> shared.Command:
    """Adds the parameters `store`, `output`, `group_by`, `folds`, `split`, `seed` and `overwrite`."""
    options = shared.together(
        shared.store_argument,
        click.option(
            "-o", "--output", required=True, type=click.Path(path_type=Path), metavar="RUN", help="The run's folder."
        ),
        click.option("--group-by", metavar="REGEX", help="Finds the person in a key, as '/([a-z]+)_' does in a/eli_1."),
        click.option("--folds", type=int, metavar="N", help="Cross-validate in N folds, even with an official split."),
        click.option("--split", metavar="N", help="Run only this official split or fold.  [default: all]"),
        click.option("--seed", type=click.IntRange(0, 2**31 - 1), default=0, metavar="N", help="[default: 0]"),
        click.option("--overwrite", is_flag=True, help="Replace a finished run that had other options."),
    )
    return options(command)


@contextmanager
def needing_train_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if (package := (error.name or "").partition(".")[0]) not in _TRAIN_EXTRA:
            raise
        raise FlowprepError(f"this needs {package}; install it with: pip install 'flowprep[train]'") from None


def echo_progress(text: str) -> None:
    click.echo(printable(text), err=True)


def echo_result(metrics: dict[str, Any], run: Path) -> None:
    from flowprep.train.metrics import headline
    from flowprep.train.runs import REPORT_FILE

    click.echo(printable(f"Test {headline(metrics)}; see {run / REPORT_FILE}"))
