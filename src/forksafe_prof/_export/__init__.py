"""From a spool to a trace. A worker imports this only to export a `trace()` that has ended."""
