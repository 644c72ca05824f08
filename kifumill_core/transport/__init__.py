"""How workers and the collector talk: messages, sockets, addresses and keys."""
