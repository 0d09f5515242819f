"""The clock for the harness's own timeouts, which must not run out because the machine stalled."""

import time

_POLL_S = 0.005
_STALL_S = 0.1


class PollingClock:
    """Advances at each `pause` by the time since the last one. A long gap is a stall, and adds little."""

    def __init__(self) -> None:
        self.now_s = 0.0
        self.stalls = 0
        self._woke_s = time.monotonic()

    def pause(self) -> None:
        time.sleep(_POLL_S)
        woke_s = time.monotonic()
        gap_s, self._woke_s = woke_s - self._woke_s, woke_s
        self.now_s += min(gap_s, _STALL_S)
        self.stalls += gap_s > _STALL_S
