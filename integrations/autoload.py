"""Lightning's entry points. They run for every Trainer in the environment, so this imports nothing heavy."""


def lightning_callbacks() -> list[object]:
    return []


pytorch_lightning_callbacks = lightning_callbacks
