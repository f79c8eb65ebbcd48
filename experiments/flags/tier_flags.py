"""The flags that say which client has which size of device, and who takes part."""

from typing import TYPE_CHECKING, Any

import tff_fl

from .options import Flag, Options

if TYPE_CHECKING:
    from tff_fl.data import ClientTiers, FederatedData

_TIERS = "several --keep or counts of --keys"
_USE = f"{_TIERS}, or --lowest_tier"
FLAGS = [
    Flag("tier_shares", list, None, "The share of clients in each tier: 0.6,0.3,0.1.", _USE),
    Flag(
        "tier_file",
        str,
        None,
        "A table with the columns client and tier, which counts from 0.",
        f"{_USE}, and no --tier_shares",
        brief=False,
    ),
    Flag(
        "clients_per_tier",
        list,
        None,
        "How many of each tier join a round: 4,3,3.",
        _TIERS,
        brief=False,
    ),
    Flag(
        "lowest_tier",
        int,
        None,
        "Only clients of this tier and the later ones train. Tiers count from 0.",
        brief=False,
        minimum=0,
    ),
]


class Tiering:
    """The tiers' flags. It reads them at once, and deals the tiers when the data is there."""

    def __init__(self, options: Options, keeps: int) -> None:
        """`keeps` is the number of tiers that the builder gets, or 0."""
        self._seed, self._lowest = options.take("seed"), options.take("lowest_tier")
        self._keeps = keeps
        self._shares, self._file, self.clients_per_tier = None, None, None
        if keeps or self._lowest is not None:
            self._shares = _numbers(options, "tier_shares", float, keeps)
            self._file = None if self._shares else options.take("tier_file")
        if keeps:
            self.clients_per_tier = _numbers(options, "clients_per_tier", int, keeps)
        if self._lowest is not None and not (self._shares or self._file):
            raise ValueError("--lowest_tier needs to know the tiers: add --tier_shares.")
        rules = options.applied.get("rule", [])
        if self._lowest and any(getattr(part.target, "forges_updates", False) for part in rules):
            raise ValueError(
                "--lowest_tier leaves gaps in the clients' ids, so an attack's share of them would "
                "not hold. Leave out the one or the other."
            )

    def deal(self, data: "FederatedData") -> "tuple[ClientTiers | None, FederatedData]":
        """Returns the tiers, if flags or privacy ask, and the data of the clients that train."""
        from tff_fl.data.devices import follows_names

        if self._shares:
            tiers = tff_fl.data.ClientTiers.by_shares(data, self._shares, seed=self._seed)
        elif self._file:
            tiers = tff_fl.data.ClientTiers.from_file(data, self._file)
        elif self._keeps > 1 and follows_names(data.train):  # Taking turns by id would tie them.
            equal = [1 / self._keeps] * self._keeps
            tiers = tff_fl.data.ClientTiers.by_shares(data, equal, seed=self._seed)
        else:
            return None, data
        return tiers, tiers.from_tier(self._lowest, data) if self._lowest else data


def _numbers(options: Options, flag: str, kind: type, keeps: int) -> list[Any] | None:
    if not (texts := options.take(flag)):
        options.settle(flag, None)
        return None
    try:
        numbers = list(map(kind, texts))
    except ValueError:
        wanted = "a whole number" if kind is int else "a number"
        raise ValueError(f"--{flag}={','.join(texts)} needs {wanted} for each tier.") from None
    if keeps and len(numbers) != keeps:
        raise ValueError(
            f"--{flag} has {len(numbers)} numbers; give one for each of {keeps} tiers."
        )
    options.settle(flag, numbers)
    return numbers
