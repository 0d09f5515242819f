"""From a trace file to findings, tables and the page."""
