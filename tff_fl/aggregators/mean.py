"""The default aggregator."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Mean:
    """The weighted mean. Unlike a TFF factory, it takes updates at the clients' own size."""
