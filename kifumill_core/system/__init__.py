"""The operating system: files, text, logs, signals, errors and CUDA."""
