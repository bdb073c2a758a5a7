import click

from flowprep.cli import options as shared


@click.command("worker")
@click.argument("scheduler")
@shared.device_option
@shared.gpus_option
def command(scheduler: str, device: str, gpus: list[int] | None) -> None:
    """Join a Dask cluster with this node's GPUs or cores.

    SCHEDULER is the file of `flowprep scheduler`, or the file or address of a Dask scheduler of your own. The command
    ends when the scheduler does.
    """
    from flowprep.pipeline.seats import describe, working_seats
    from flowprep.pipeline.supervisor import serve

    seats, remark = working_seats(device, gpus)
    click.echo(f"Devices: {describe(seats)}{remark}", err=True)
    serve(scheduler, seats)
