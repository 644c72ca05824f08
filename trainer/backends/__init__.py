"""The frameworks that the learner can train with."""
