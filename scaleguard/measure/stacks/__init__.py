"""Samples the stacks of the training thread and of loader workers."""
