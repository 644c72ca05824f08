"""The learner: it trains on stored games, and publishes models."""
