"""How far a host's clock is from ours, by round trips."""

from typing import NamedTuple


class Offset(NamedTuple):
    """Bounds on a host's clock minus ours. They hold however a round trip's delay was split."""

    low_ns: int
    high_ns: int

    @classmethod
    def of_round_trip(cls, sent_ns: int, theirs_ns: int, received_ns: int) -> "Offset":
        return cls(theirs_ns - received_ns, theirs_ns - sent_ns)

    @classmethod
    def narrowest(cls, trips: list["Offset"]) -> "Offset":
        """The tightest bounds, from the quickest request and the quickest reply of any of the trips."""
        return cls(*sorted((max(trip.low_ns for trip in trips), min(trip.high_ns for trip in trips))))


class Estimate(NamedTuple):
    offset_ns: int
    uncertainty_ns: int


def estimate(measured: list[Offset]) -> Estimate:
    """Combines the offsets from before and after a capture. The uncertainty covers the drift between them."""
    offset_ns = sum(Offset.narrowest(measured)) // 2
    return Estimate(offset_ns, max(abs(bound_ns - offset_ns) for offset in measured for bound_ns in offset))
