"""The rank that this process is in a distributed job, or the one that it serves. Integrations tell it."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from forksafe_prof._base.fields import Fields

# A rank's children inherit its launcher's variables too. The first armed process to see them copies them
# here, which tells the others that they only serve that rank. It holds NUMBER/SIZE/PID. The size is there
# because a rank may launch a larger job, one of whose ranks has its number; the pid, because a rank may exec.
_CLAIM_VARIABLE = "FSPROF_RANK"


class Rank:
    def __init__(self) -> None:
        self.number = ""  # its own, or that of the rank that it serves
        self.variables: Fields = {}  # for its new interpreters
        self.is_launcher = False  # then it starts the ranks, and is none, whatever its variables say
        self._facts: Fields = {}  # set only in the rank's own process
        self._unless_named = False

    def claim(self, number: str, world_size: str, unless_named: bool = False) -> None:
        """From a launcher's variables; the first call counts. `world_size` is empty if they do not tell.

        With `unless_named`, a process that a library has named is taken for the worker of an unarmed rank.
        """
        if self.number or self.is_launcher:
            return
        self.number, self._unless_named = number, unless_named
        place, pid = f"{number}/{world_size}", str(os.getpid())
        claimed, _, claimant = os.environ.get(_CLAIM_VARIABLE, "").rpartition("/")
        if claimed != place or claimant == pid:
            self._facts = {"rank": number} | ({"world_size": world_size} if world_size else {})
            self.variables = {_CLAIM_VARIABLE: f"{place}/{pid}"}

    def join(self, number: str, world_size: str, backend: str) -> None:
        """From a group that this process has joined. That overrides any variables, and needs none."""
        self.number, self._unless_named = number, False
        self._facts = {"rank": number, "world_size": world_size, "backend": backend}

    def reset_in_child(self) -> None:
        self._facts, self.is_launcher = {}, False

    def fields(self, name: str | None) -> Fields:
        """The role and the facts of a rank or a launcher, given any name that a library has for it."""
        if self.is_launcher:
            return {"role": "launcher"}
        facts = self._facts
        return (
            {"role": f"rank {facts['rank']}"} | facts if facts and not (self._unless_named and name) else {}
        )


rank = Rank()
