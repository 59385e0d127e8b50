"""Plants known faults on this machine's own devices, and checks what ScaleGuard makes of them."""
