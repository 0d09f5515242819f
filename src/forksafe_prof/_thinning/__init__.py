"""Makes the old part of a spool smaller."""
