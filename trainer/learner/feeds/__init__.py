"""Where the learner's minibatches come from."""
