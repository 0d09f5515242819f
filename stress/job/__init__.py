"""The programs under test. They are armed; the rest of `stress` only watches them from outside."""
