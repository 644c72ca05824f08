"""A worker's games on their way to the trainer, and models on their way back."""
