"""Stage 2: carry each rank's records to rank 0 over the job's store."""
