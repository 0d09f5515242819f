"""Takes the flight recorder's past out of this host's rings, as a spool that is ready to export.

It only reads files: it needs no daemon, and the job cannot tell.
"""

import errno
import os
import shlex
import time
from typing import Any, NamedTuple

from forksafe_prof._base import fsprof_dir, procfs
from forksafe_prof._base.clocks import wall_less_monotonic_ns
from forksafe_prof._base.errors import FormatError, FsprofError, describe
from forksafe_prof._base.fields import Fields, pack_fields
from forksafe_prof._base.units import MS_NS, SECOND_NS, format_duration
from forksafe_prof._control.local.unrolling import LastMoments, unroll
from forksafe_prof._native import core
from forksafe_prof._spool import disk, layout, owner
from forksafe_prof._spool.capture import Capture, spool_path
from forksafe_prof._spool.observed import Observed
from forksafe_prof._spool.rings import RingCopy, Unpublished, read_shortage
from forksafe_prof._spool.selection import Selection

_SILENCE_NS = 5 * SECOND_NS  # after which a worker in another pid namespace is taken to have ended
_HOW_TO = "Start the job with FSPROF_FLIGHT=30s, or with `fsprof run --flight 30s -- COMMAND`."


class Snapshot(NamedTuple):
    capture: Capture
    observed: Observed
    # Plain data on each worker that ended without running its exit handlers; docs/hangs.md describes it.
    vanished: list[dict[str, Any]]


class NoRingError(FsprofError):
    pass


def take_snapshot(
    directory: str, selection: Selection, output: str, last_ns: int | None = None, per_process: bool = False
) -> Snapshot:
    """Next, export the capture, which removes its spool. `output` and `per_process` are only noted there.

    The window ends now, or where the rings do if every selected worker has ended. Its length is `last_ns`,
    or else the longest that those workers were told to keep.
    """
    ring_pool = f"{directory}/{layout.RING_POOL}"
    everyone, notes = _read_rings(ring_pool) if fsprof_dir.inspect(directory) else ([], [])
    rings = [ring for ring in everyone if selection.includes_report(ring.facts)]
    if not rings:
        raise NoRingError("\n".join([_why_none(directory, everyone), *notes]))
    # Times from two boots cannot share a trace.
    newest = max(rings, key=lambda ring: (_is_this_boot(ring), _wall_ns(ring) + ring.last_ns))
    selected, rings = rings, [ring for ring in rings if ring.facts.get("boot") == newest.facts.get("boot")]
    notes += _note_other_boots(selected, rings)
    now_ns, alive = core.now_ns(), {ring.worker for ring in rings if _is_alive(ring)}
    if alive:
        end_ns, wall_ns = now_ns, wall_less_monotonic_ns()
        window_ns = max(int(ring.facts["flight_ns"]) for ring in rings if ring.worker in alive)
    else:
        end_ns, wall_ns = max(ring.last_ns for ring in rings) + MS_NS, _wall_ns(newest)
        window_ns = int(newest.facts["flight_ns"])
        ended = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime((wall_ns + end_ns) // SECOND_NS))
        notes.append(f"no worker is running, so this is the time before the last one ended, at {ended}")
    start_ns = end_ns - (last_ns or window_ns)
    earlier = [ring for ring in rings if ring.last_ns < start_ns and ring.worker not in alive]
    rings = [ring for ring in rings if ring.last_ns >= start_ns or ring.worker in alive]
    notes += _note_earlier(earlier, rings, end_ns) + _note_shortage(ring_pool, start_ns, end_ns)
    start_ns = max(start_ns, min(ring.began_ns for ring in rings))

    fields = selection.as_fields() | {"host": newest.facts.get("host", ""), "output": output}
    fields["per_process"] = str(int(per_process))
    fields |= {f"note.{index}": note for index, note in enumerate(notes)}
    capture = _write_spool(directory, rings, fields, (start_ns, end_ns, wall_ns + start_ns))
    observed = Observed()
    observed.alive, observed.names_exits = alive, True
    gone = [ring for ring in rings if ring.worker not in alive and "left" not in ring.facts]
    return Snapshot(capture, observed, [_last_moments(ring, wall_ns) for ring in gone])


def _read_rings(ring_pool: str) -> tuple[list[RingCopy], list[str]]:
    try:
        names = sorted(name for name in os.listdir(ring_pool) if name.endswith(".ring"))
    except FileNotFoundError:
        names = []
    rings: dict[str, RingCopy] = {}
    notes = []
    for name in names:
        try:
            ring = RingCopy(f"{ring_pool}/{name}")
            # Parse these now, so that a bad value loses only this ring, and not the whole snapshot.
            Selection().includes_report(ring.facts), int(ring.facts["flight_ns"]), _wall_ns(ring)
        except (Unpublished, FileNotFoundError):
            continue  # a new worker is taking it over
        except OSError as error:
            notes.append(f"{ring_pool}/{name} cannot be read: {describe(error)}")
        except FormatError as error:
            notes.append(f"{ring_pool}/{name} {error}")
        except (KeyError, ValueError):
            notes.append(f"{ring_pool}/{name} is damaged")
        else:  # a worker has two if its recorder was turned off and on
            rings[ring.worker] = max(ring, rings.get(ring.worker, ring), key=lambda ring: ring.began_ns)
    return list(rings.values()), notes[:3] + (
        [f"{len(notes) - 3} more rings cannot be read"] if notes[3:] else []
    )


def _why_none(directory: str, everyone: list[RingCopy]) -> str:
    if not everyone:
        return f"no flight recorder has run in FSPROF_DIR {directory}.\n{_HOW_TO}"
    jobs = dict.fromkeys(ring.facts.get("job", "") for ring in sorted(everyone, key=lambda r: -r.last_ns))
    return f"no flight recorder matches these filters.\nThe latest jobs with one are {list(jobs)[:8]}."


def _wall_ns(ring: RingCopy) -> int:
    """Unix time at the zero of the ring's clock."""
    return int(ring.facts["wall_ns"])


def _is_this_boot(ring: RingCopy) -> bool:
    return ring.facts.get("boot") == procfs.boot_id()


def _is_alive(ring: RingCopy) -> bool:
    if not _is_this_boot(ring) or "left" in ring.facts:
        return False
    if ring.namespace != procfs.pid_namespace():
        return core.now_ns() - ring.last_ns < _SILENCE_NS
    return procfs.is_alive(ring.pid, ring.birth_ns)


def _note_earlier(earlier: list[RingCopy], shown: list[RingCopy], end_ns: int) -> list[str]:
    """Tells of workers of the same job that vanished before the window.

    A pool waits for ever for a worker that was killed, so the cause of a hang may be long past.
    """
    jobs = {ring.facts.get("job") for ring in shown}
    gone = [ring for ring in earlier if "left" not in ring.facts and ring.facts.get("job") in jobs]
    if not gone:
        return []
    ring = max(gone, key=lambda ring: ring.last_ns)
    who = f"pid {ring.pid} ({ring.facts.get('role', '')[:60]})"
    others = f" and {len(gone) - 1} more" if gone[1:] else ""
    seconds = (end_ns - ring.last_ns + int(ring.facts["flight_ns"])) // SECOND_NS + 60
    ago = format_duration(end_ns - ring.last_ns)
    return [f"{who}{others} ended before this window, {ago} ago; `--last {seconds}s` reaches back to it"]


def _note_other_boots(selected: list[RingCopy], shown: list[RingCopy]) -> list[str]:
    """Tells of workers that vanished in another boot, as when a job restarts after its host has crashed."""
    boot = shown[0].facts.get("boot")
    gone = [ring for ring in selected if ring.facts.get("boot") != boot and "left" not in ring.facts]
    if not gone:
        return []
    job = max(gone, key=lambda ring: _wall_ns(ring) + ring.last_ns).facts.get("job", "")
    runs_again = any(ring.facts.get("job") == job for ring in shown)
    hint = "" if runs_again else f"; `--job {shlex.quote(job)}` selects theirs"
    return [f"workers that vanished in another boot are left out{hint}"]


def _note_shortage(ring_pool: str, start_ns: int, end_ns: int) -> list[str]:
    shortage, notes = read_shortage(ring_pool), []
    start_ns = max(start_ns, 1)  # zero means never, and a window can reach back before the boot
    if start_ns <= shortage.evicted_ns <= end_ns:
        notes.append(
            "some workers that ended in this window are missing, since newer ones needed their rings"
        )
    if start_ns <= shortage.refused_ns <= end_ns + SECOND_NS:
        causes = {errno.EBUSY: "live workers had them all; raise flight_size", errno.ENOSPC: disk.NEARLY_FULL}
        cause = causes.get(shortage.refusal) or os.strerror(shortage.refusal)
        notes.append(f"some workers got no ring: {cause}")
    return notes


def _write_spool(
    directory: str, rings: list[RingCopy], fields: Fields, times: tuple[int, int, int]
) -> Capture:
    """Writes the rings out as a spool. It is never announced, so no worker joins it."""
    path = spool_path(directory, owner.new_capture_id())
    origin = {"owner": str(os.getpid()), "namespace": str(procfs.pid_namespace()), "boot": procfs.boot_id()}
    # By default the owner is checked as of the window's start, which is before this process began.
    origin["owner_seen_ns"] = str(core.now_ns())
    text = pack_fields(fields | origin)
    # Mark it as stopped. Otherwise `recover` would set its end by this boot's clock, and the rings may be
    # from another boot.
    start = (layout.CONTROL_MAGIC, layout.VERSION, layout.STOP_OWNER)
    header = layout.CONTROL.pack(*start, *times, 0, 0, 0, 0, len(text), 0, 0)
    kept_bytes = disk.kept_from_exports(directory)
    try:
        os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        os.mkdir(path, 0o700)
        with open(f"{path}/control", "xb") as file:
            file.write(header + bytes(layout.LOSS_SLOT.size) + text)
        for ring in rings:
            size = sum(len(chunk.data) for lane in ring.lanes for chunk in lane)
            if core.disk_space(directory)[0] - size < kept_bytes:
                raise OSError(errno.ENOSPC, disk.NEARLY_FULL)
            unroll(ring, path, *times[:2])
        return Capture(path)
    except BaseException as error:
        owner.remove(path)
        if isinstance(error, OSError):
            raise FsprofError(f"cannot create a spool in FSPROF_DIR {directory}: {describe(error)}") from None
        raise


def _last_moments(ring: RingCopy, wall_ns: int) -> dict[str, Any]:
    names = {name: ring.facts.get(name, "") for name in ("host", "job", "role")}
    times = {
        "last_seen": (wall_ns + ring.last_ns) / SECOND_NS,
        "lived_s": (ring.last_ns - ring.birth_ns) / SECOND_NS,
    }
    return {"pid": ring.pid, "ppid": ring.ppid} | names | times | LastMoments(ring).as_data()
