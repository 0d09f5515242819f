"""Hours of a busy job, from a spool that is made for the purpose."""
