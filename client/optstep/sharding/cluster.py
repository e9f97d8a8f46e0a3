"""The servers of one client."""

from collections.abc import Sequence

from optstep.errors import InvalidArgument, quote
from optstep.rpc.call import ConnectionState
from optstep.rpc.endpoint import Endpoint
from optstep.rpc.retry import RetryPolicy, ServerLink
from optstep.sharding.router import Router


class Cluster:
    """The servers at `endpoints`, whose calls are retried as `retry_policy` decides.

    Attributes:
        server_links: The link to each server.
        link: The link that the client's calls use: that of the only server, or else a `Router` over all of them.
    """

    def __init__(self, endpoints: Sequence[Endpoint], retry_policy: RetryPolicy) -> None:
        addresses = [endpoint.address for endpoint in endpoints]
        if not addresses:
            raise InvalidArgument("the list of addresses is empty")
        if duplicates := [address for address in addresses if addresses.count(address) > 1]:
            raise InvalidArgument(f"the address {quote(duplicates[0])} is listed twice")
        self.server_links = links = [ServerLink(endpoint, retry_policy) for endpoint in endpoints]
        self.link: ConnectionState = links[0] if len(links) == 1 else Router(links)

    def close(self) -> None:
        """Close all links."""
        for link in (self.link, *self.server_links):
            link.close()
