"""The recorder, the meter that holds the instruments, and the making of packets."""
