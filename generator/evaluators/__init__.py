"""The back ends that run a network for the search. `loading.open_evaluator` chooses among them."""
