"""Maximum likelihood on the moves of single particles, whose pairing is known, summed over, or the best one."""
