import socket
from pathlib import Path

import click


@click.command("scheduler")
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--host", default=socket.gethostname, help="The name or address to listen on.  [default: this node's]")
@click.option("--port", type=click.IntRange(0, 65535), default=0, metavar="N", help="[default: any free one]")
def command(file: Path, host: str, port: int) -> None:
    """Start a scheduler for a run on several nodes.

    Its address and credentials go to FILE, which only you can read. Give that to `flowprep worker` on each node, and
    to `extract --scheduler`. The command runs until it is stopped, and then removes FILE.
    """
    from flowprep.pipeline.scheduler import run_scheduler

    def announce(address: str) -> None:
        click.echo(f"Scheduler: {address}, with its credentials in {file}", err=True)
        if address.startswith("tls://127."):
            click.echo("Only this node can reach it; give --host an address that the others can.", err=True)

    run_scheduler(file, host, port, announce)
