"""The terminal, the page, TensorBoard's text and ClearML say the same of one report."""

import html
import io
import re

import pytest
from tensorboard.plugin_util import markdown_to_safe_html

from scaleguard.integrations.clearml.plots import plots
from scaleguard.integrations.tensorboard.text import verdict_text
from scaleguard.present.console import Console
from scaleguard.present.evidence import in_words
from scaleguard.present.page import body
from scaleguard.present.terminal import print_report
from tests.support.simulated import Job
from tests.support.updates import hung, updates, with_everything

pytestmark = pytest.mark.untimed


def plain(markup):
    return html.unescape(re.sub("<[^>]*>", "", markup))


def terminal(update):
    print_report(Console(shown := io.StringIO()), update.run, update.report)
    return shown.getvalue()


def clearml(update):
    tables = [plot["data"][0] for _, plot in plots(update) if plot["data"][0]["type"] == "table"]
    columns = [
        column for table in tables for column in (table["header"]["values"], *table["cells"]["values"])
    ]
    return html.unescape(" ".join(cell for column in columns for cell in column))


SHOWN = {
    "terminal": terminal,
    "page": lambda update: plain(body(update.view)),
    "text": lambda update: plain(markdown_to_safe_html(verdict_text(update))),
    "clearml": clearml,
}


@pytest.mark.parametrize("where", SHOWN)
@pytest.mark.parametrize(
    "update", [with_everything(), next(updates(hung(), None, every=60))], ids=["many", "hang"]
)
def test_every_view_has_the_same_verdict_figures_and_findings(update, where):
    view, shown = update.view, re.sub("[`“”]", "", SHOWN[where](update))
    said = [view.verdict, *map(" ".join, view.headlines)]
    for card in view.cards:
        said += [card.headline, card.text, card.fix, *(what for _, what in card.code)]
    assert [text for text in said if text.replace("`", "") not in shown] == []


@pytest.mark.parametrize(
    ("name", "state", "opening"),
    [
        ("", "finished", "2 ranks"),
        ("", "running", "Live: 2"),
        ("wide", "finished", "wide: 2"),
        ("wide", "running", "wide (live): 2"),
    ],
)
def test_the_terminal_gives_the_runs_name_and_marks_a_live_one(name, state, opening):
    [update] = updates(Job(2).set(name=name, state=state), None, every=60)
    assert terminal(update).splitlines()[1].startswith(opening)


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("bandwidth_bits_per_s", 94e6, "bandwidth: 94 Mbit/s"),
        ("bytes_per_step", 2e6, "amount: 2 MB a step"),
        ("seconds_left", 7200, "time left: 2.0 h"),
        ("cost_alone", 0.451, "gain of fixing only this, while it lasts: 45%"),
        ("stages_ms", [12.2, 40], "time of each stage: 12 ms, 40 ms"),
        ("cause", "split-twice", "cause: split twice"),
        ("groups", [[0, 1], [2, 3]], "groups: ranks 0 and 1; ranks 2 and 3"),
        ("waiting", list(range(1000)), "waiting: ranks 0-999"),
        ("sources", [{"source": "log_a-b", "calls_per_step": 3}], "sources: source log_a-b, calls 3 a step"),
        ("upload_ms", 1500, "upload: 1,500 ms"),
        ("queue_depth", 12345.6, "queue depth: 12,346"),
        ("odd_share", "most", "odd: most"),
        ("accumulation", None, ""),
    ],
)
def test_evidence_gets_words_and_the_unit_that_its_key_ends_in(key, value, words):
    assert "".join(map(": ".join, in_words({key: value}))) == words
