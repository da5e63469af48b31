"""The commands that start, join and end a Ray cluster."""

from pathlib import Path
from typing import Annotated

import typer

from snapsde_cluster import nodes

app = typer.Typer(help="A Ray cluster behind a token, for `ray job submit`.", no_args_is_help=True)

Cpus = Annotated[int | None, typer.Option(min=0, help="The cores to offer trials. By default, all.")]
Gpus = Annotated[int | None, typer.Option(min=0, help="The GPUs to offer trials. By default, all.")]
Memory = Annotated[float | None, typer.Option(min=0.1, help="The GiB to offer trials. By default, what is free.")]
Block = Annotated[bool, typer.Option("--block", help="Stay until interrupted, and then end the node.")]


@app.command()
def up(
    address: Annotated[
        str | None, typer.Option(help="This machine's address, for others to join. By default, loopback.")
    ] = None,
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="At which nodes join. By default, a free one.")
    ] = None,
    token_file: Annotated[Path | None, typer.Option(help="Holds the token. By default, a new one is made.")] = None,
    cpus: Cpus = None,
    gpus: Gpus = None,
    memory: Memory = None,
    block: Block = False,
) -> None:
    """Start its head. Its jobs run in the current folder."""
    head = nodes.up(nodes.Offer(cpus, gpus, memory), address, port, token_file)
    print(f"A cluster is up at {head.address}, for jobs in {head.root}. To use it:")
    print('    eval "$(snapsde cluster env)"', flush=True)
    if not head.head.startswith(nodes.LOOPBACK):
        print(f"To add a machine, copy {head.token} to it privately, and there run:")
        print(f"    snapsde cluster join {head.head} --token-file FILE", flush=True)
    if block:
        nodes.stay(head)


@app.command()
def join(
    head: Annotated[str | None, typer.Argument(help="HOST:PORT, as `up` printed. By default, this machine's.")] = None,
    address: Annotated[
        str | None, typer.Option(help="This machine's address. By default, the one that faces the head.")
    ] = None,
    token_file: Annotated[Path | None, typer.Option(help="A copy of the head's token.")] = None,
    cpus: Cpus = None,
    gpus: Gpus = None,
    memory: Memory = None,
    block: Block = False,
) -> None:
    """Add this machine to a cluster, as a further node."""
    node = nodes.join(nodes.Offer(cpus, gpus, memory), head, address, token_file)
    print(f"A node has joined {node.head}, as process {node.pid}.", flush=True)
    if block:
        nodes.stay(node)


@app.command()
def env() -> None:
    """Print the shell line that points `ray job` at it."""
    print(nodes.running().shell_line())


@app.command()
def down() -> None:
    """End the nodes that up and join started on this machine, with their jobs, and no other Ray."""
    print("The cluster is down." if nodes.down() else "No cluster was up.")
