"""The owner's side of a capture: creating the spool, ending the window, and removing the spool."""

from __future__ import annotations

import os
import time

from forksafe_prof._base import fsprof_dir, procfs
from forksafe_prof._base.clocks import wall_less_monotonic_ns
from forksafe_prof._base.errors import FsprofError, describe
from forksafe_prof._base.fields import pack_fields
from forksafe_prof._base.late_imports import late_imports
from forksafe_prof._base.settings import CAPTURE_OPTIONS, Settings
from forksafe_prof._base.units import MS_NS, NEVER_NS, SECOND_NS
from forksafe_prof._native import core
from forksafe_prof._spool import cells, disk, layout, notices
from forksafe_prof._spool.capture import Capture, StepPlan, announcement_path, spool_path
from forksafe_prof._spool.segments import namespace_of, segments_by_worker

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

    from forksafe_prof._spool.selection import Selection

_LOSS_SLOTS = 512
_ABANDONED = "abandoned"
_REMOVED = ".removed-"
_OWN_ENDINGS = (".seg", *layout.READING_ENDINGS, f".{notices.HOLD}", f".{notices.STEPS}")
_OWN_NAMES = ("control", "observed", cells.FILE_NAME, _ABANDONED)
_SAVE_DEADLINE_NS = 5 * SECOND_NS


def new_capture_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(4).hex()}"


def begin(
    directory: str,
    selection: Selection,
    options: Mapping[str, object],
    output: str,
    duration_ns: int | None = None,
    capture_id: str | None = None,
    steps: StepPlan | None = None,
    start_ns: int = 0,
    per_process: bool = False,
    asks_for_gpu: bool = False,
) -> Capture:
    """Opens the window. `options` holds only what was asked for; each worker has its own defaults.

    Workers join at once. If `start_ns` is still to come, what they record until then is left out.
    """
    fsprof_dir.prepare(directory)
    _finish_removals(directory)
    disk.sweep_rings(directory)
    path = spool_path(directory, capture_id or new_capture_id())
    fields = selection.as_fields() | {
        "owner": str(os.getpid()),
        "namespace": str(procfs.pid_namespace()),
        "boot": procfs.boot_id(),
        "host": os.uname().nodename,
        "output": output,
        "per_process": str(int(per_process)),
        "asks_for_gpu": str(int(asks_for_gpu)),
    }
    fields |= (steps or StepPlan(0)).as_fields()
    fields |= {f"option.{name}": str(options[name]) for name in CAPTURE_OPTIONS if name in options}
    given = Settings().updated({name: options[name] for name in CAPTURE_OPTIONS if name in options})
    text = pack_fields(fields | given.for_monitor(only_given=True))
    body = bytes((1 + _LOSS_SLOTS) * layout.LOSS_SLOT.size) + text
    _check_room(directory)
    try:
        os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        os.mkdir(path, 0o700)
        start_ns = max(start_ns, core.now_ns())
        end_ns = NEVER_NS if duration_ns is None else start_ns + duration_ns
        times = (start_ns, end_ns, start_ns + wall_less_monotonic_ns())
        sizes = (given.max_bytes, layout.CONTROL.size + len(body), 0, _LOSS_SLOTS, len(text))
        header = layout.CONTROL.pack(layout.CONTROL_MAGIC, layout.VERSION, 0, *times, *sizes, 0, 0)
        core.create_file(f"{path}/control", header + body)
        capture = Capture(path)
        core.create_file(announcement_path(path), b"")  # last: a worker that sees it finds a whole control
    except OSError as error:
        remove(path)
        raise FsprofError(f"cannot create a spool in FSPROF_DIR {directory}: {describe(error)}") from None
    return capture


def _check_room(directory: str) -> None:
    if shortage := disk.why_no_room(directory):
        spools = len(left_behind(directory))
        hint = f", or run `fsprof recover` for the {spools} spools left there" if spools else ""
        raise FsprofError(
            f"FSPROF_DIR {directory} is nearly full: {shortage}. "
            f"Free some space, or set FSPROF_DIR to a folder on another disk{hint}"
        )


def end(capture: Capture) -> None:
    control = None
    while control is not capture.control:  # another thread's `SpoolKeeper` may have just replaced it
        control = capture.control
        control.stop(layout.STOP_OWNER)
    if capture.stop_reason() == layout.STOP_RENEWED:  # by another process of the same command
        try:
            core.Control(f"{capture.path}/control").stop(layout.STOP_OWNER)
        except OSError:
            pass
    _withdraw(capture.path)


def end_left_behind(capture: Capture) -> None:
    """Ends a capture for `fsprof recover`. If its owner died before the end, it is marked as cut short."""
    if not any(os.path.exists(f"{capture.path}/{name}") for name in ("observed", _ABANDONED)):
        # Another boot's times can be ahead of our clock, and ending by that would cut them all off.
        now_ns = core.now_ns() if capture.is_this_boot else NEVER_NS
        capture.control.stop(layout.STOP_ORPHANED, min(now_ns, capture.control.end_ns() - 1))
    _withdraw(capture.path)


def wait_for_saves(capture: Capture, is_hurried: bool = False) -> None:
    """Once the window has ended, waits for the workers that still hold events in memory.

    Operators, for one, stay in torch's memory until a worker's main thread reaches a safe point.
    """
    if not capture.is_this_boot:
        return
    deadline_ns, pause = core.now_ns() + _SAVE_DEADLINE_NS // (3 if is_hurried else 1), core.FutexEvent()
    segments = segments_by_worker(capture.path)

    def may_still_save(worker: str) -> bool:
        pid, birth_ns = layout.split_worker_id(worker)
        is_visible = worker in segments and namespace_of(segments[worker][0]) == capture.namespace
        is_caller = pid == os.getpid() and core.is_main_thread()  # it cannot save while it waits here
        return not is_visible or (not is_caller and procfs.is_alive(pid, birth_ns))

    while core.now_ns() < deadline_ns and any(map(may_still_save, notices.read(capture.path, notices.HOLD))):
        pause.wait(0, core.now_ns() + 10 * MS_NS)


def outgoing_prefix(path: str) -> str:
    """How the names begin of the folders in FSPROF_DIR from which an agent sends this spool's trace."""
    return f"outgoing-{os.path.basename(path)}-"


def _remove_outgoing(path: str) -> None:
    """Removes any such folder that a killed agent left."""
    directory = os.path.dirname(os.path.dirname(path))
    try:
        for name in os.listdir(directory):
            if name.startswith(outgoing_prefix(path)):
                with late_imports():
                    import shutil

                    shutil.rmtree(f"{directory}/{name}")
    except OSError:
        pass


def remove(path: str) -> None:
    """Deletes a spool. Call it only once its trace is safely written."""
    _withdraw(path)
    _remove_outgoing(path)
    # Renamed first, so that a late worker cannot add a segment and a half-removed spool is not recovered.
    renamed = os.path.join(os.path.dirname(path), _REMOVED + os.path.basename(path))
    try:
        os.rename(path, renamed)
        if not _delete(renamed):  # `fsprof recover` can be pointed at a folder with the user's files too
            os.rename(renamed, path)
    except OSError:
        pass


def _delete(spool: str) -> bool:
    """Deletes only our files. False if any remain, and so the folder too."""
    for name in os.listdir(spool):
        if name.removesuffix(".tmp").endswith(_OWN_ENDINGS) or name.removesuffix(".tmp") in _OWN_NAMES:
            try:
                os.unlink(f"{spool}/{name}")
            except FileNotFoundError:
                pass  # another command is removing it too
            except PermissionError:
                return False  # a read-only copy
    if os.listdir(spool):
        return False
    os.rmdir(spool)
    return True


def _finish_removals(directory: str) -> None:
    """Deletes the spools whose owner was killed halfway through `remove`."""
    spools = spool_path(directory, "")
    try:
        for name in os.listdir(spools):
            if name.startswith(_REMOVED):
                _delete(spools + name)
    except OSError:
        pass


def left_behind(directory: str) -> list[Capture]:
    """Captures whose owner has gone, or has given up on the export; the oldest first."""
    if fsprof_dir.inspect(directory):
        _finish_removals(directory)
    found = []
    spools = spool_path(directory, "")
    for name in (
        core.list_directory(spools) if fsprof_dir.inspect(directory) and os.path.isdir(spools) else ()
    ):
        try:
            capture = Capture(spools + name)
        except (OSError, FsprofError):
            continue  # it is being created or removed; or `fsprof recover` with its name says what is wrong
        if capture.is_orphaned(procfs.pid_namespace()) or os.path.exists(f"{capture.path}/{_ABANDONED}"):
            found.append(capture)
    return sorted(found, key=lambda capture: capture.wall_ns)


def abandon(capture: Capture) -> None:
    """Offers the spool to `fsprof recover`, although its owner may live on."""
    try:
        open(f"{capture.path}/{_ABANDONED}", "wb").close()
    except OSError:
        pass


def _withdraw(path: str) -> None:
    try:
        os.unlink(announcement_path(path))
    except OSError:
        pass
