"""The rows of one process in a trace: its threads, and made-up ones beside them."""

from collections.abc import Iterator

from forksafe_prof._formats.sink import Sink, Track


class Tracks:
    def __init__(self, pid: int, os_pid: int, made_up_ids: Iterator[int]) -> None:
        self.pid = pid
        self.os_pid = os_pid
        self.thread_names = {os_pid: "MainThread"}
        self._made_up_ids = made_up_ids
        self._tracks: dict[tuple[int, str], Track] = {}
        # Viewers put the main thread first, then order rows by id. Its samples or calls get the lowest
        # made-up id, so that they come before every other made-up row.
        self._reserved_ids = dict.fromkeys([(os_pid, "samples"), (os_pid, "calls")], next(made_up_ids))

    def of_thread(self, thread: int, purpose: str = "") -> Track:
        """With a purpose, a row beside the thread's own. Thread 0 stands for the whole process."""
        track = self._tracks.get((thread, purpose))
        if track is None:
            tid = (
                (self._reserved_ids.get((thread, purpose)) or next(self._made_up_ids)) if purpose else thread
            )
            track = self._tracks[thread, purpose] = Track(self.pid, tid)
        return track

    def existing(self, thread: int, purpose: str) -> Track | None:
        return self._tracks.get((thread, purpose))

    def known_threads(self) -> set[int]:
        return self.thread_names.keys() | {thread for thread, _ in self._tracks}

    def made_up_id(self) -> int:
        return next(self._made_up_ids)

    def write_names(self, sink: Sink) -> None:
        for (thread, purpose), track in self._tracks.items():
            name = self.thread_names.get(thread, f"thread {thread}") if thread else ""
            sink.name_track(track, f"{name} {purpose}".strip())
