"""Garbage-collection pauses."""

from __future__ import annotations

import gc

from forksafe_prof._spool.collector_states import OK
from forksafe_prof._worker.collectors.contract import Collector


class GcPauses(Collector):
    name = "gc"

    def start(self) -> str:
        gc.callbacks.append(self._context.recorder.on_gc)
        return OK

    def stop(self) -> None:
        try:
            gc.callbacks.remove(self._context.recorder.on_gc)
        except ValueError:
            pass  # the program cleared the list

    abandon = stop
