"""Which addresses may be fetched."""

import socket
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

from retinue.system.threads import thread_future
from retinue.tools import ToolError
from retinue.web import wording

_GLOBAL_UNICAST = IPv6Network("2000::/3")
_TRANSLATED = IPv6Network("64:ff9b::/96")


class Addresses:
    """The addresses that are public, and those of the host names and networks in `allowed`."""

    def __init__(self, allowed: Iterable[str]) -> None:
        self._names: set[str] = set()
        self._networks: list[IPv4Network | IPv6Network] = []
        for each in [allowed] if isinstance(allowed, str) else allowed:
            try:
                self._networks.append(ip_network(each, strict=False))
            except ValueError:
                if "/" in each or ":" in each:
                    raise ValueError(f"{each!r} is not a host name, an address or a network") from None
                self._names.add(each.lower())

    async def of(self, host: str) -> list[str]:
        """Resolves and checks a name. Connect to what this gives, since the name may change its address."""
        found = await thread_future(lambda: _resolve(host))
        if host not in self._names and not all(self._permits(ip_address(each)) for each in found):
            raise ToolError(wording.PRIVATE.format(host))
        return found

    def _permits(self, address: IPv4Address | IPv6Address) -> bool:
        return _is_public(address) or any(address in network for network in self._networks)


def _resolve(host: str) -> list[str]:
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(address[0]) for *_, address in found))


def _is_public(address: IPv4Address | IPv6Address) -> bool:
    if isinstance(address, IPv4Address):
        return address.is_global and not address.is_multicast
    if address in _TRANSLATED:
        return _is_public(IPv4Address(address.packed[-4:]))
    return address in _GLOBAL_UNICAST and address.is_global and address.sixtofour is None
