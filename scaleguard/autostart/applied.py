"""Which of the settings of `scaleguard run --apply` have taken effect in this process."""

# Each dict is replaced when it changes, so a reader can tell that by its identity.
in_effect: dict[str, str] = {}
waiting: dict[str, str] = {}


def ask_for(name: str, value: str) -> None:
    global waiting
    waiting = waiting | {name: value}


def took_effect(name: str) -> None:
    global in_effect, waiting
    if name in waiting:
        in_effect = in_effect | {name: waiting[name]}
        waiting = {other: value for other, value in waiting.items() if other != name}
