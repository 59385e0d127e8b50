"""The Markdown of TensorBoard's Text view."""

import re
from typing import Any

from scaleguard import Alert, Finding, Update

_PLAIN = str.maketrans({"\n": " ", "&": "&amp;", "<": "&lt;", ">": "&gt;"})


def verdict_text(update: Update) -> str:
    """The verdict, with the whole of the worst problem and a line for each other one."""
    view = update.words
    figures = ", ".join(map(" ".join, view.headlines))
    parts = [f"**{view.prose(view.verdict, _literal, _code)}**"]
    parts.append(f"{'At the end' if update.final else 'So far'}: {_literal(figures)}.")
    parts += _explained(view.cards[0], update) if view.cards else []
    parts.append("\n".join(f"- **{card.severity}:** {_literal(card.headline)}" for card in view.cards[1:]))
    return "\n\n".join(filter(None, parts))


def finding_text(finding: Finding, update: Update) -> str:
    card = update.card(finding)
    parts = [f"**{card.severity}: {_literal(card.headline)}**", *_explained(card, update)]
    return "\n\n".join(filter(None, parts))


def alert_text(alert: Alert) -> str:
    return f"**{_literal(alert.summary)}**"


def _explained(card: Any, update: Update) -> list[str]:
    message, fix = (update.words.prose(text, _literal, _code) for text in (card.message, card.fix))
    lines = "\n".join(f"- {_code(place)} {_literal(what)}" for place, what in card.code)
    return [f"{message} {card.when}".strip(), lines, f"**Fix:** {fix}"]


def _code(text: str) -> str:
    return _literal(text) if "`" in text or "\n" in text else f"`{text}`"


def _literal(text: str) -> str:
    """`text` such that TensorBoard's Markdown shows it as typed. An underscore inside a word is harmless."""
    return re.sub(r"[\\`*\[\]]|^[#+-]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text.translate(_PLAIN))
