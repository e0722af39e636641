"""The flags for several devices and hosts, which every command that runs a model takes."""

import argparse
import os
import sys

import jax

from tljax.llm.devices import parse_mesh


def add_device_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--mesh",
        type=_mesh,
        metavar="fsdp=4,tensor=2",
        help="the sizes of the axes data, fsdp and tensor (default: split the weights if they need it)",
    )
    add("--coordinator", metavar="HOST:PORT", help="where process 0 of a run on several hosts listens")
    add("--processes", type=int, metavar="N", help="how many take part")
    add("--process-id", type=int, metavar="I", help="which of them this is, from 0")


def _mesh(text: str) -> str:
    try:
        return ",".join(f"{axis}={size}" for axis, size in parse_mesh(text).items())
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error).removeprefix("`mesh` ")) from None


def check_cluster(args: argparse.Namespace) -> None:
    cluster = (args.coordinator, args.processes, args.process_id)
    if cluster.count(None) == len(cluster):
        return
    if None in cluster:
        raise ValueError("a run on several hosts needs all of --coordinator, --processes and --process-id")
    host, _, port = args.coordinator.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise ValueError(f"the coordinator should be HOST:PORT, got {args.coordinator!r}")
    if args.processes < 1:
        raise ValueError(f"--processes must be at least 1, got {args.processes}")
    if not 0 <= args.process_id < args.processes:
        raise ValueError(f"the process id must be from 0 to {args.processes - 1}, got {args.process_id}")


def join_cluster(args: argparse.Namespace) -> None:
    """Join any other processes. Only the first prints results. Nothing may have used a device yet."""
    check_cluster(args)
    if (coordinator := args.coordinator) is not None:
        print(
            f"waiting for all {args.processes} processes to reach {coordinator}", file=sys.stderr, flush=True
        )
        # JAX would listen on every interface, which a run on one host has no need of.
        host = coordinator.rpartition(":")[0]
        local = host in ("localhost", "[::1]") or host.startswith("127.")
        jax.distributed.initialize(
            coordinator,
            args.processes,
            args.process_id,
            cluster_detection_method="deactivate",
            coordinator_bind_address=coordinator if local else None,
        )
    if jax.process_index():  # The hosts of a TPU pod find each other without any flag.
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
