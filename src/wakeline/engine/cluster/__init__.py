"""Runs on Dask's workers.

workers.py  the connection, and whether a worker is fit for use
tasks.py    a batch run, as tasks that hand rows to each other in a shared folder
actors.py   a live run's shards, as actors. `engine/shards/` says what they do
"""
