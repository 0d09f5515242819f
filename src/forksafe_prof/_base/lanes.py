"""Puts stretches of time on as few rows as will hold them without overlap."""

import heapq


class Lanes:
    def __init__(self) -> None:
        self._busy: list[tuple[int, int]] = []  # until when, and the lane
        self._free: list[int] = []

    def take(self, start_ns: int, end_ns: int) -> int:
        """The lowest lane that is free, from 0. Call it in order of start."""
        while self._busy and self._busy[0][0] <= start_ns:
            heapq.heappush(self._free, heapq.heappop(self._busy)[1])
        lane = heapq.heappop(self._free) if self._free else len(self._busy)
        heapq.heappush(self._busy, (end_ns, lane))
        return lane
