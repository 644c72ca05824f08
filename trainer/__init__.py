"""The trainer: a collector that stores games and a learner that publishes models."""
