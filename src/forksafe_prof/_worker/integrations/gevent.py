"""gevent: keeps the children of its `subprocess` out of traces."""

from __future__ import annotations

import sys

from forksafe_prof._worker.integrations.contract import Integration

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

_SUBPROCESS = "gevent.subprocess"


class GeventIntegration(Integration):
    def is_about_to_exec(self) -> bool:
        """gevent starts a subprocess with a plain os.fork(), and then runs Python until the exec."""
        frame: FrameType | None = sys._getframe() if _SUBPROCESS in sys.modules else None
        while frame:
            if frame.f_code.co_name == "_execute_child" and frame.f_globals.get("__name__") == _SUBPROCESS:
                return True
            frame = frame.f_back
        return False
