"""`run` and `trainer`: one launcher process that keeps a collector, a learner and workers going."""
