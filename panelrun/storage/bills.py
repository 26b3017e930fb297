"""A provider's real bill, as the user entered it: how it is stored in a run's events, and how it is shown."""

import msgspec

from panelrun.money import NANO_PER_USD, format_usd, to_usd

BILL_ENTERED = "bill_entered"
ROUNDING = NANO_PER_USD // 100  # a bill is in whole cents


class Coverage(msgspec.Struct, kw_only=True):
    """What the raw record held for some endpoints at one moment. Money is in nano-dollars."""

    through: dict[str, int]  # by raw log, its last record
    usage: int  # the cost of reported usage
    unconfirmed: int  # the worst case of outcomes that had none
    unanswered: dict[str, int]  # the worst case of each attempt that had no outcome at all

    @property
    def most(self) -> int:
        return self.usage + self.unconfirmed + sum(self.unanswered.values())


class BillSummary(msgspec.Struct, frozen=True):
    """A bill, for `status`, `results.json` and `verify`."""

    endpoints: list[str]
    usd: float
    usage_usd: float  # the cost of the usage that had been reported
    settled_usd: float  # the unconfirmed spend that it replaced
    excess_usd: float  # by how much it is above the two together

    def __str__(self) -> str:
        said = (
            f"The bill of {format_usd(self.usd)} for {', '.join(self.endpoints)} stands for "
            f"{format_usd(self.usage_usd)} of reported usage and {format_usd(self.settled_usd)} that was unconfirmed."
        )
        if self.excess_usd:
            said += (
                f" It is {format_usd(self.excess_usd)} above their sum, and counts in full. Unless that is a tax or a "
                "typo, the study's prices are too low, and further calls can pass the cap."
            )
        return said


class Bill(msgspec.Struct, kw_only=True):
    """All that a provider charged for a run's attempts on some endpoints, up to the moment that it covers."""

    number: int  # its place among the run's bills, since two machines' clocks may differ
    endpoints: list[str]
    amount: int
    covers: Coverage
    lost: int = 0  # spend whose records had vanished, if this is the bill for the whole run

    @property
    def is_short(self) -> bool:
        """Below the reported usage. Such a figure is stale or partial, so it says nothing of the other attempts."""
        return self.amount <= self.covers.usage + self.lost - ROUNDING

    @property
    def summary(self) -> BillSummary:
        usage, most = self.covers.usage, self.covers.most + self.lost
        excess = self.amount - most if self.amount >= most + ROUNDING else 0
        return BillSummary(self.endpoints, *map(to_usd, (self.amount, usage, most - usage, excess)))
