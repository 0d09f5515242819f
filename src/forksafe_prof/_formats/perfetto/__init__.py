"""Perfetto's protobuf format, .pftrace."""
