"""Finding the network interface on which the machines of a job can reach each other."""

import functools
import ipaddress
import os
import socket

import torch.distributed as dist


@functools.cache
def choose_host_interface() -> None:
    """Set GLOO_SOCKET_IFNAME for a job on several machines, unless the user has.

    gloo would listen on the address of the machine's own name, which is often a loopback one.
    Every process must call this.
    """
    environment = os.environ
    if not {"MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE"} <= environment.keys():
        return
    if environment["WORLD_SIZE"] in ("1", environment.get("LOCAL_WORLD_SIZE")):
        return
    # The first machine may know its own name only as loopback, so it asks what the others see.
    store, rank, size = next(dist.rendezvous("env://"))
    _stores.append(store)
    prefix = f"detlib/master/{environment.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    store.set(f"{prefix}/{rank}", _resolved(environment["MASTER_ADDR"]))
    for other in [rank, *range(size)]:
        address = store.get(f"{prefix}/{other}").decode()
        if not ipaddress.ip_address(address).is_loopback:
            if name := interface_towards(address):
                environment.setdefault("GLOO_SOCKET_IFNAME", name)
            return


# Without torchrun the main process serves the store, and must do so until the others have read it.
_stores: list[dist.Store] = []


def _resolved(host: str) -> str:
    return str(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0][4][0])


def interface_towards(address: str) -> str | None:
    """The interface that this machine's routes choose for `address`. Nothing is sent."""
    import psutil

    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))
        own = probe.getsockname()[0]
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == own for entry in entries):
            return name
    return None
