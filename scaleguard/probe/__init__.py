"""Measures the links between ranks, outside any training job."""
