"""The supervisor starts a job's ranks, and decides whether to finish, retry, requeue or give up.

`job.py` is the job's life, `verdict.py` says how a try ended, and `policy.py` what follows.
All of it may run in a container, so commands and the site's files are reached only through `batch_shell.py`.
"""
