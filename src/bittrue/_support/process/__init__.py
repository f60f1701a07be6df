"""Threads, worker processes, signals, deadlines and progress."""
