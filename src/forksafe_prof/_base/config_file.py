"""The file that FSPROF_CONFIG names."""

from __future__ import annotations

import os

# Bound at import, so that our threads do not call a mock that the program's tests install later.
from os import stat
from stat import S_ISREG

from forksafe_prof._base.errors import UsageError, describe
from forksafe_prof._base.late_imports import late_imports
from forksafe_prof._base.settings import Settings
from forksafe_prof._native import core

_MAX_BYTES = 65536


class ConfigFile:
    """The last good contents of the file, and what is wrong with it now."""

    def __init__(self) -> None:
        named = os.environ.get("FSPROF_CONFIG")
        self.path = os.path.abspath(named) if named else None
        self.values: dict[str, object] = {}
        self.settings = Settings()
        self.error: str | None = None
        self._version: object = None
        if self.path:
            with late_imports():
                import tomllib

                # Our threads must not import, and newer versions of tomllib import parts of themselves on
                # first use. Parse a float and a date now, so that those imports happen here.
                tomllib.loads("a = 1.5\nb = 2000-01-01")
            self._parse_toml = tomllib.loads
            self.refresh()

    def refresh(self) -> None:
        if not self.path:
            return
        try:
            status = stat(self.path)
            version = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            if version == self._version:
                return
            self._version = version
            if not S_ISREG(status.st_mode):
                raise UsageError("not a regular file")
            values = self._parse(core.read_file(self.path, _MAX_BYTES + 1))
            self.settings, self.values, self.error = Settings().updated(values), values, None
        except OSError as error:
            self._version = None
            self.error = f"{self.path}: {describe(error)}"
        except (ValueError, RecursionError) as error:
            self.error = f"{self.path}: {error}"

    def _parse(self, data: bytes) -> dict[str, object]:
        if len(data) > _MAX_BYTES:
            raise UsageError(f"larger than the limit of {_MAX_BYTES // 1024} KiB")
        text = decode_text(data).replace("\r\n", "\n").replace("\r", "\n")
        return {name.replace("-", "_"): value for name, value in self._parse_toml(text).items()}


def decode_text(data: bytes) -> str:
    """The text of a file that a user wrote: this one, a host file or a Kineto config.

    Bytes that are not UTF-8 become lone surrogates. They do no harm in a comment, and no value allows them.
    """
    if b"\0" in data:
        raise UsageError(
            "it holds NUL bytes, as UTF-16 does, and only UTF-8 is read; "
            "save it as UTF-8, or convert it with `iconv -f UTF-16 -t UTF-8`"
        )
    # Not "utf-8-sig": its first use imports a module, which a worker's config thread must not do.
    return data.decode("utf-8", "surrogateescape").removeprefix("\ufeff")
