"""The Markdown of TensorBoard's Text view."""

import re
from typing import Any

from scaleguard import Update

_PLAIN = str.maketrans({"\n": " ", "&": "&amp;", "<": "&lt;", ">": "&gt;"})


def verdict_text(update: Update) -> str:
    """The verdict, the main figures, and every finding."""
    view = update.words
    parts = [f"**{view.prose(view.verdict, _literal, _code)}**"]
    parts.append(f"{'At the end' if update.final else 'So far'}: {_literal(view.figures_line)}.")
    return "\n\n".join([*parts, *(_card_text(card, update) for card in view.cards)])


def findings_text(rule: str, update: Update) -> str:
    """One rule's current findings, below the alerts for its warnings that are over or withdrawn."""
    closed = [alert for alert in update.alerts if alert.closes and alert.finding.rule == rule]
    parts = [f"**{_literal(alert.summary)}**" for alert in closed]
    parts += (_card_text(update.card(one), update) for one in update.report.findings if one.rule == rule)
    return "\n\n".join(parts) or "**This is no longer found.**"


def _card_text(card: Any, update: Update) -> str:
    message, fix = (update.words.prose(text, _literal, _code) for text in (card.text, card.fix))
    lines = "\n".join(f"- {_code(place)} {_literal(what)}" for place, what in card.code)
    headline = f"**{card.severity}: {_literal(card.headline)}**"
    return "\n\n".join(filter(None, [headline, message, lines, f"**Fix:** {fix}"]))


def _code(text: str) -> str:
    return _literal(text) if "`" in text or "\n" in text else f"`{text}`"


def _literal(text: str) -> str:
    """`text` such that TensorBoard's Markdown shows it as typed. An underscore inside a word is harmless."""
    return re.sub(r"[\\`*\[\]]|^[#+-]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text.translate(_PLAIN))
