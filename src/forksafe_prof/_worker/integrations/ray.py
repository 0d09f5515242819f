"""Ray: names an actor's process after its class, since all of Ray's workers run the same script."""

from __future__ import annotations

from forksafe_prof._worker.imports import module_globals
from forksafe_prof._worker.integrations.contract import Integration


class RayIntegration(Integration):
    def __init__(self) -> None:
        self._is_forked = False  # since arming; such a child has a copy of the actor, but is not the actor

    def identify(self, program: str) -> None:
        self._is_forked = False

    def reset_in_child(self) -> None:
        self._is_forked = True

    def role(self, so_far: str | None) -> str | None:
        if so_far or self._is_forked:
            return so_far
        actors = getattr(module_globals("ray._private.worker").get("global_worker"), "actors", None)
        if type(actors) is not dict or not actors:
            return None
        return f"actor {type(next(iter(actors.copy().values()))).__name__}"  # a process holds only one
