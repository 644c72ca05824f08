"""The collector: it stores the workers' games, and hands out models and settings."""
