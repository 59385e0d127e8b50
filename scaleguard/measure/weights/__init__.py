"""Looks at a few values of the weights now and then, to see whether they move and are alike on replicas."""
