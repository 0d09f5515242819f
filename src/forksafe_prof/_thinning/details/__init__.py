"""Makes the old records of each writer but the sampler's smaller: long events stay, and the rest are counted.

A thinned writer has three parts: the records that are settled; one LEFT_OUT record; and a few that the next
round must see again, such as the step that is under way. Later records follow those.
"""

from forksafe_prof._thinning.details.passes import is_thinnable, thin

__all__ = ["is_thinnable", "thin"]
