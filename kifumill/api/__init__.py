"""`kifumill.Engine` and `kifumill.generate`.

Both do their work in a child process. Our `generator` package could not be imported beside a user's
own generator.py, and a notebook should not have its signals, threads or CUDA state changed.
"""
