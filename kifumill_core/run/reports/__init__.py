"""The small files in RUN/status by which each process says what it is doing."""
