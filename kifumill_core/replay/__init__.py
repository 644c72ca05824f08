"""From games to minibatches: samples, value targets and the replay window."""
