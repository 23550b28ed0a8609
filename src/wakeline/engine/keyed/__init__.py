"""Runs track operators: all that the engine does for a tool that keeps state for each track.

runner.py     one step of one operator; start here
clock.py      each track's watermark, timers and expiry
timers.py     which tracks need a look, though they have no row
slots.py      from a track's id to the index of its state
arrays.py     arrays by slot, and how they grow
history.py    each track's last few rows
row_store.py  rows by position; row_file.py has those that are seldom read
deques.py     the saved form of each track's queue of records
state.py      all state by slot, and its saved form
"""
