"""How the ranks find each other: the process group, and a network interface on which gloo can reach them all."""

import json
import os
import socket
from datetime import timedelta
from ipaddress import ip_address

import psutil
import torch.distributed as dist

from seqloom.utils.errors import SeqloomError

_CONNECTING = timedelta(minutes=2)
_FOREVER = timedelta(days=30)  # preparing a large corpus outlasts torch's time-outs


def join_process_group(backend: str, timeout: timedelta, name: str) -> None:
    """Joins the other processes that give the same `name`. Neither this nor `new_gloo_group` touches a GPU."""
    store, rank, count = next(dist.rendezvous("env://", timeout=timeout))
    store = dist.PrefixStore(f"seqloom/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{name}", store)
    _choose_gloo_interface(store, rank, count)
    dist.init_process_group(backend, store=store, rank=rank, world_size=count, timeout=timeout)


def new_gloo_group() -> dist.ProcessGroup:
    """A group that fails soon if it cannot connect, and then waits for ever. All ranks must call this together."""
    try:
        group = dist.new_group(backend="gloo", timeout=_CONNECTING)
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise SeqloomError(
            f"the ranks cannot reach each other over gloo: set GLOO_SOCKET_IFNAME to the network interface "
            f"that joins the machines ({cause})"
        ) from error
    assert isinstance(group, dist.ProcessGroup)  # every rank is a member
    group.set_timeout(_FOREVER)
    return group


def _choose_gloo_interface(store: dist.Store, rank: int, count: int) -> None:
    """gloo listens on the host name's address, which Debian, Ubuntu and many containers make a loopback one.

    Such a rank takes the interface that leads to the main machine. On that machine, where MASTER_ADDR may be loopback
    too, it takes the one by which the others came.
    """
    own, main = _route(os.environ["MASTER_ADDR"])
    store.set(f"route/{rank}", json.dumps(main))
    mains = [json.loads(each) for each in store.multi_get([f"route/{other}" for other in range(count)])]
    if "GLOO_SOCKET_IFNAME" in os.environ or not _host_name_is_loopback():
        return
    address = next((each for each in (own, *mains) if not ip_address(each).is_loopback), None)
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == address for each in addresses):
            os.environ["GLOO_SOCKET_IFNAME"] = interface.partition(":")[0]  # without an alias's label


def _route(host: str) -> tuple[str, str]:
    """This machine's address on the way to `host`, and that host's. Connecting a datagram socket sends nothing."""
    port = int(os.environ["MASTER_PORT"])
    for family, kind, _, _, address in socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_DGRAM):
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(address)
                return probe.getsockname()[0], str(address[0])
        except OSError:  # such as an IPv6 address, on a machine without IPv6
            continue
    raise SeqloomError(f"this machine has no route to MASTER_ADDR, {host}")


def _host_name_is_loopback() -> bool:
    try:
        first = socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM)[0]
    except socket.gaierror:  # gloo then falls back to loopback
        return True
    return ip_address(first[4][0]).is_loopback
