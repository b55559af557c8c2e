"""Where a job's tasks run: in this process, or on Dask."""
