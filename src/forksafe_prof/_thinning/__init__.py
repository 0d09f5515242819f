"""Makes the older part of a spool smaller while its capture goes on, so that any length of run fits."""
