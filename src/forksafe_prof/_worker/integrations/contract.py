"""The hooks through which the rest of the worker uses what we know of a library, without naming it."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from forksafe_prof._base.fields import Fields


class Integration:
    """Every hook does nothing by default. There is one instance for the life of the process, armed or not.

    It never imports its library: it uses the program's copy, if the program has loaded one.
    """

    # Its `Collector` classes. Each recording makes one of each.
    collectors: tuple[type, ...] = ()
    # The library's own programs for `python -c` or `-m`: a piece of the code or module, and their role.
    helper_programs: tuple[tuple[str, str], ...] = ()

    # Arming and disarming. These run under the worker's lock and the fork guard, so they must not wait.

    def identify(self, program: str) -> None:
        """First, to learn what this process is."""

    def shared_job(self) -> str:
        """A job id that is the same in all that one launcher started. `fsprof run` asks too, unarmed."""
        return ""

    def install(self, on_new_role: Callable[[], None]) -> None:
        """Attaches to the library. `on_new_role` makes the worker check which captures select it now."""

    def poll(self) -> None:
        """Whenever the monitor has Python code run, as at the start of a capture."""

    def uninstall(self) -> None:
        """In stop()."""

    # What the process is. Any thread may ask, ours too, so these only read attributes.

    def role(self, so_far: str | None) -> str | None:
        """The role, given the one from the integrations before this in the table."""
        return so_far

    def facts(self) -> Fields:
        """More fields for this process's record in a trace. They may change."""
        return {}

    def cells(self) -> dict[str, str]:
        """The text of the program's code that is in no file, by the name that a trace gives it."""
        return {}

    # For a recorder that can only start and stop at certain points. These run on the program's threads.

    def at_safe_point(self) -> None:
        """It may start or stop now: at an edge of a trace() block, or in the parent once fork() returns."""

    def at_step(self) -> None:
        """The same, just before a step boundary."""

    def pause(self) -> None:
        """It must stop and save: before a fork, after a capture's last step, in stop() and at exit."""

    # Forks.

    def reset_in_child(self) -> None:
        """Forgets what was true only of the parent. It must not wait, or touch a lock that it inherited."""

    def is_about_to_exec(self) -> bool:
        """In a child, once fork() has returned. If so, the child starts no thread and joins no capture."""
        return False

    # For a collector that holds events in memory, in a process that the library ends without atexit.
    # A collector asks again whenever it starts; asking twice for one action is the same as asking once.

    def call_at_exit(self, action: Callable[[], None], last: bool = False) -> None:
        """Calls `action` as such a process ends. With `last`, only once the program's threads have ended."""

    def call_before_kill(self, action: Callable[[], None]) -> None:
        """Calls `action` at each point after which the library may kill this process."""
