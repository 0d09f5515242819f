"""File formats. A trace format has its reader beside its writer; the stack formats are only written.

`reading.open_trace` and `writing.open_writer` pick the trace format.
"""
