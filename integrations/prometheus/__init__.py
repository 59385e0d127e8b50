"""Gives a run's figures to Prometheus. The option `prometheus` switches this on."""

__all__ = ()
