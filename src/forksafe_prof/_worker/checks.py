"""What the checks of CPython's private layout have turned off. They ran at the C module's import."""

from __future__ import annotations

from forksafe_prof._native import core

_features_off = core.features_off()

# Empty if this process can be armed.
ARMING_FAULT = _features_off.get("arming", "")
REASONS = [ARMING_FAULT] if ARMING_FAULT else list(_features_off.values())
PROBLEMS = [("python", ". Also, ".join(REASONS), 1)] if REASONS else []
