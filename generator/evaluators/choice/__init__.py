"""How `auto` finds the fastest back end that gives the right answers on a GPU."""
