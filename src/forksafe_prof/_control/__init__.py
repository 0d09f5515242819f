"""Everything that runs outside the user's job to find its workers and to own its captures.

A folder imports only from those above it:

    daemon/    the daemon, and the way to reach it
    local/     captures, stacks and snapshots of this host's workers
    cluster/   the same across many hosts
    dynolog/   all that involves Dynolog or Kineto: protocol/, then server/, then capture/
"""
