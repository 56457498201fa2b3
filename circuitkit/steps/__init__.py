"""What each step of a run does. A step's file has its job, and `jobs(run, model)`: what the store lacks."""
