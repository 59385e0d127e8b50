"""A warning opens, worsens and ends, in the log and at a real endpoint."""

import logging
import time
from dataclasses import replace

import msgspec
import numpy as np
import pytest

from scaleguard import Alert, Finding, ScaleGuardError, Sink
from scaleguard.background import requests
from scaleguard.integrations.prometheus.sink import PrometheusSink
from scaleguard.live.alerts.messages import MAX_TEXT, of_alert
from scaleguard.live.alerts.outbox import BURST, PAUSE_S, Outbox
from scaleguard.live.alerts.webhook import Webhook
from scaleguard.live.announcer import Announcer
from scaleguard.live.faults import Faults
from scaleguard.live.open_findings import QUIET_S
from scaleguard.live.options import read_options
from scaleguard.live.sink_outlet import SinkOutlet
from tests.support.endpoint import SECRET, endpoint
from tests.support.ranks import free_port
from tests.support.simulated import Job
from tests.support.updates import updates

SLOW = Finding(
    rule="straggler", severity="warning", ranks=[1], phase="data", cost=0.2, message="M.", fix="F."
)


@pytest.fixture(scope="module")
def update():
    return next(updates(Job(2, 40), None))


def events_of(job, every=20):
    announcer, events = Announcer(()), []
    for one in updates(job, None, every=every):
        now = float(one.run.totals.phases_ms[0].sum()) / 1000
        events += [alert.event for alert in announcer.announce(one.report, one.run, now, one.final)[1]]
    return events


def events_for(update, findings_by_second):
    """The alerts, with their seconds, where each second's report has these findings."""
    announcer, events = Announcer(()), []
    for second, findings in enumerate(findings_by_second):
        report, run = (
            msgspec.structs.replace(update.report, findings=findings),
            replace(update.run, steps=20 * second),
        )
        events += [
            (second, a.event, *a.finding.ranks) for a in announcer.announce(report, run, second, False)[1]
        ]
    return events, announcer.open.findings


def changed(**fields):
    return msgspec.structs.replace(SLOW, **fields)


def test_a_fault_that_passes_is_said_to_be_over_and_is_said_again_when_it_comes_back(caplog):
    job = Job(2, 1500).add("data", 60, [1], [*range(100, 200), *range(1400, 1500)])
    assert events_of(job) == ["opened", "ended", "opened"]
    over = caplog.records[1]
    assert over.levelno == logging.WARNING and over.message.startswith("ScaleGuard over: straggler on rank 1")


def test_a_lasting_fault_is_never_closed_and_a_growing_one_worsens_once():
    assert events_of(Job(2, 800, noise=0.1).add("data", 30, [1])) == ["opened"]
    assert events_of(Job(2, 1200).add("data", 10, [1]).add("data", 90, [1], slice(1000, None))) == [
        "opened",
        "worsened",
    ]
    assert events_of(Job(2, 1500).add("backward", np.arange(1500)[:, None] / 12, [1]), 50) == [
        "opened",
        "worsened",
    ]


def test_a_warning_that_the_reports_drop_or_lay_on_another_rank_is_withdrawn(update, caplog):
    seconds = (
        [[SLOW]] * 3
        + [[]]
        + [[SLOW]] * 3
        + [[changed(ranks=[0])]] * 3
        + [[changed(ranks=[0], severity="info")]] * 3
    )
    events, still_open = events_for(update, seconds)
    assert events == [(1, "opened", 1), (8, "opened", 0), (8, "withdrawn", 1), (11, "withdrawn", 0)]
    assert not still_open and "ScaleGuard withdrawn: straggler on rank 1, in data." in caplog.text


def test_a_warning_that_spreads_to_another_rank_worsens_once(update):
    events, _ = events_for(update, [[SLOW]] * 3 + [[changed(ranks=[0, 1])]] * 5)
    assert events == [(1, "opened", 1), (4, "worsened", 0, 1)]


def test_the_last_report_withdraws_at_once(update):
    announcer = Announcer(())
    for second in (1, 2):
        report = msgspec.structs.replace(update.report, findings=[SLOW])
        announcer.announce(report, replace(update.run, steps=20 * second), second, False)
    assert announcer.announce(update.report, update.run, 2.1, True)[1] == [Alert("withdrawn", SLOW)]


def test_a_flapping_finding_stays_open_until_it_has_been_gone_for_long(update):
    flapping = ([[SLOW]] * 5 + [[]] * 5) * 100
    events, still_open = events_for(update, flapping + [[]] * round(QUIET_S) + [[SLOW]] * 3)
    assert [event for _, event, _ in events] == ["opened", "withdrawn"] * 3 + ["opened"]
    assert events[5][0] == len(flapping) - 5 + QUIET_S and still_open == [SLOW]


def test_a_fault_that_moves_from_rank_to_rank_does_not_flood_and_hides_no_hang():
    outbox, sent = Outbox(), []
    for second in range(3600):
        finding = changed(ranks=[second // 20 % 512])
        alerts = [Alert("opened" if second % 20 == 0 else "withdrawn", finding)] * (second % 10 == 0)
        for alert in alerts + [Alert("opened", changed(rule="hang"))] * (second == 1000):
            outbox.add(of_alert(alert, "job", None, second, []))
        while message := outbox.next(second):
            outbox.done(message, second)
            sent.append((second, message["rule"], message["event"]))
    events = [event for _, rule, event in sent if rule == "straggler"]
    assert events == ["opened", "withdrawn"] * (BURST + 3599 // round(PAUSE_S))
    assert (1000, "hang", "opened") in sent


def test_users_text_calls_nobody_and_links_nowhere():
    name = "<!channel> @here [a](http://b) & *c*"
    post = of_alert(Alert("opened", changed(message="&" * 3000)), name, None, 1, [])
    shown = post["text"].replace("\u200b", "").replace("&lt;", "<").replace("&gt;", ">").replace("&amp;", "&")
    assert name in shown and shown.endswith("&&…") and len(post["text"]) <= MAX_TEXT and not post["mrkdwn"]
    assert not any(active in post["text"] for active in ("<", "@here", "]("))


def webhook(url):
    return Webhook(read_options({"webhook": url}, {}), Faults())


def last(update):
    run = replace(update.run, meta=msgspec.structs.replace(update.run.meta, state="finished"))
    return replace(update, run=run, final=True, open_findings=[SLOW])


def until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_each_alert_arrives_once_with_its_fields_though_the_server_is_busy_at_first(update, caplog):
    with endpoint(lambda number: 503 if number <= 2 else 200) as server:
        hook = webhook(server.url.replace("//", "//me:p%40ss@"))
        hook.write(replace(update, alerts=[Alert("opened", SLOW)]))
        until(lambda: server.posts)
        hook.write(update)
        hook.write(last(update))
        hook.close_soon()
        until(lambda: len(server.posts) == 2)
    opened, finished = server.posts
    assert opened.items() >= (msgspec.to_builtins(SLOW) | {"event": "opened", "hosts": ["node1"]}).items()
    assert opened["text"] == f"ScaleGuard, train.py: Warning: {SLOW.headline}.\nM.\nFix: F."
    assert finished["event"] == "finished" and len(caplog.records) == 1
    assert server.requests[0].headers["Authorization"] == "Basic bWU6cEBzcw=="


@pytest.mark.parametrize("kind", ["webhook", "prometheus"])
@pytest.mark.parametrize("status", ["dead", None, 403, 302, 500])
def test_a_bad_endpoint_costs_one_warning_that_keeps_the_secret_and_is_not_waited_for(
    kind, status, update, caplog, monkeypatch
):
    caplog.set_level(logging.DEBUG, "scaleguard")
    monkeypatch.setattr(requests, "TIMEOUT_S", 0.2)
    monkeypatch.setattr(requests, "LAST_WAIT_S", 3600)
    with endpoint(lambda number: status if number == 1 else None) as server:
        url = f"http://127.0.0.1:{free_port()}/{SECRET}" if status == "dead" else server.url
        outlet = webhook(url) if kind == "webhook" else SinkOutlet(PrometheusSink(url, "1"), Faults())
        outlet.write(replace(update, alerts=[Alert("opened", SLOW)]))
        until(lambda: caplog.records)
        monkeypatch.setattr(requests, "TIMEOUT_S", 3600)
        outlet.write(last(update))
        outlet.close_soon()
        outlet.wait(time.monotonic() + 3600)  # The test's own timeout ends this if it waits.
    assert [record.levelno for record in caplog.records].count(logging.WARNING) == 1
    assert SECRET not in caplog.text and "127.0.0.1" not in caplog.text


def test_a_sink_that_fails_gets_the_alerts_later(update):
    class Flaky(Sink):
        got = None

        def write(self, update):
            is_first, self.got = self.got is None, update.alerts
            assert not is_first

    alerts, outlet = [Alert("opened", SLOW), Alert("ended", SLOW)], SinkOutlet(sink := Flaky(), Faults())
    outlet.write(replace(update, alerts=alerts[:1]))
    outlet.write(replace(update, alerts=alerts[1:], final=True))
    outlet.close_soon()
    assert outlet.wait(time.monotonic() + 20) and sink.got == alerts


@pytest.mark.parametrize("name", ["webhook", "prometheus"])
def test_an_address_is_never_quoted(name):
    variable = f"SCALEGUARD_{name.upper()}"
    for wrong in (
        f"htps://host/{SECRET}",
        f"https://host:port/{SECRET}",
        f"https:///{SECRET}",
        f"http://a/{SECRET} b",
    ):
        for given, environ in (({name: wrong}, {}), ({}, {variable: wrong})):
            with pytest.raises(ScaleGuardError, match="http or https address") as raised:
                read_options(given, environ)
            assert SECRET not in str(raised.value)
    options = read_options({}, {variable: f' "https://host/{SECRET}"\r\n'})
    assert getattr(options, name) == f"https://host/{SECRET}" and SECRET not in repr(options)
    with pytest.raises(ScaleGuardError, match=variable):
        read_options({"sinks": [name]}, {})


def test_a_trial_run_alerts_nobody_and_ends_no_job():
    given = {"webhook": "https://host/a", "prometheus": "host:9091", "on_hang": "exit", "sinks": ["webhook"]}
    assert read_options(given, {}).prometheus == "http://host:9091"
    options = read_options(given, {"SCALEGUARD_STOP_AFTER": "20"})
    assert (options.webhook, options.prometheus, options.on_hang, options.sinks) == (
        None,
        None,
        "explain",
        (),
    )
