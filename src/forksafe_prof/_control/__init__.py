"""Everything that runs outside the user's job to find its workers and to own its captures."""
