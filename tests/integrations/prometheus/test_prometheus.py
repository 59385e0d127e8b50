"""The series, as Prometheus's own programs read them."""

import contextlib
import json
import shutil
import subprocess
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import urlopen

import msgspec
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from scaleguard.integrations.prometheus.sink import PrometheusSink
from tests.support.jobs import Delay, Job, run_job
from tests.support.ranks import free_port
from tests.support.simulated import Job as Simulated
from tests.support.updates import hung, updates

RULES = Path(__file__).parents[3] / "examples" / "prometheus" / "alerts.yml"
NAME = 'a "name"\\ with é'


def program(name):
    return shutil.which(name) or pytest.skip(f"there is no {name} on PATH")


def promtool(*arguments, **options):
    done = subprocess.run(
        [program("promtool"), *arguments], capture_output=True, text=True, timeout=60, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr


@contextlib.contextmanager
def serving(name, *arguments):
    address = f"127.0.0.1:{free_port()}"
    command = [program(name), f"--web.listen-address={address}", *arguments]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            yield address
        finally:
            server.kill()


def query(address, expression):
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        url = f"http://{address}/api/v1/query?{urlencode({'query': expression})}"
        with contextlib.suppress(OSError), urlopen(url, timeout=10) as answer:
            if result := json.load(answer)["data"]["result"]:
                return result
        time.sleep(0.2)
    pytest.fail(f"nothing for {expression}")


def written(update, folder):
    standing = [finding for finding in update.report.findings if finding.severity != "info"]
    PrometheusSink(str(folder), "1").write(replace(update, open_findings=standing))
    text = (folder / "scaleguard-1.prom").read_text()
    return text, [sample for family in text_string_to_metric_families(text) for sample in family.samples]


@pytest.mark.timed
def test_a_server_reads_a_real_job_from_a_gateway_and_tells_a_dead_one_in_a_file(tmp_path, monkeypatch):
    (files := tmp_path / "files").mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", partial(float, time.time() - 600))
        written(next(updates(Simulated(2, 80).set(name=NAME), None, every=40)), files)
    only_files = (
        "--collector.disable-defaults",
        "--collector.textfile",
        f"--collector.textfile.directory={files}",
    )
    with (
        serving("prometheus-node-exporter", *only_files) as exporter,
        serving("prometheus-pushgateway", "--persistence.file=") as gateway,
    ):
        scraping = {
            "job_name": "all",
            "honor_labels": True,
            "static_configs": [{"targets": [exporter, gateway]}],
        }
        often = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        settings = {"global": often, "rule_files": [str(RULES)], "scrape_configs": [scraping]}
        (tmp_path / "settings.yml").write_text(yaml.dump(settings))
        paths = f"--config.file={tmp_path}/settings.yml", f"--storage.tsdb.path={tmp_path}/data"
        with serving("prometheus", *paths) as server:
            options = {"prometheus": gateway, "name": "live", "sinks": []}
            result = run_job(
                Job(steps=40, delays=(Delay("forward", 40, (1,)),), options=options), tmp_path / "runs"
            )
            assert not result.faults()
            query(server, 'scaleguard_state{name="live",state="finished"} == 1')
            assert query(server, 'scaleguard_steps_total{name="live"}')[0]["value"][1] == "40"
            [culprit] = query(server, 'scaleguard_culprit{rule="straggler"}')
            assert culprit["metric"]["rank"] == "1"
            [alert] = query(server, 'ALERTS{alertstate="firing"}')
            assert (alert["metric"]["alertname"], alert["metric"]["name"]) == ("TrainingJobDied", NAME)


def test_promtool_accepts_the_series_and_their_number_does_not_grow_with_the_ranks(tmp_path):
    job = Simulated(4096, 30, ranks_per_host=8).add("forward", 60, list(range(0, 4096, 16)))
    *_, update = updates(job, None, every=30)
    [finding] = update.report.findings
    many = [msgspec.structs.replace(finding, rule=f"rule-{number // 2}") for number in range(100)]
    text, samples = written(
        replace(update, report=msgspec.structs.replace(update.report, findings=many)), tmp_path
    )
    promtool("check", "metrics", input=text)
    assert len({(one.name, *one.labels.items()) for one in samples}) == len(samples) <= 90
    forward = {one.name: one.value for one in samples if one.labels.get("phase") == "forward"}
    assert forward["scaleguard_phase_max_duration_seconds"] == pytest.approx(0.075, rel=0.05)


def test_a_hung_job_says_so_and_shows_no_pace(tmp_path):
    update = next(updates(hung(), None))
    values = {(one.name, one.labels.get("state")): one.value for one in written(update, tmp_path)[1]}
    assert (values["scaleguard_state", "hung"], values["scaleguard_state", "running"]) == (1, 0)
    assert (
        values["scaleguard_healthy", None] == 0 and ("scaleguard_step_duration_seconds", None) not in values
    )


def test_each_rule_fires_for_its_job_and_for_no_other(tmp_path):
    jobs = {
        "healthy": ("running", True, {}, None),
        "done": ("finished", False, {"finding_open": 1}, None),
        "killed": ("running", False, {"finding_open": 1, "goodput_ratio": 0.5}, "TrainingJobDied"),
        "failed": ("failed", False, {}, "TrainingJobFailed"),
        "hung": ("hung", True, {}, "TrainingJobHangs"),
        "slow": ("running", True, {"finding_open": 1}, "TrainingJobHasAFault"),
        "restarted": ("running", True, {"goodput_ratio": 0.5}, "TrainingGoodputIsLow"),
    }
    series = []
    for name, (state, is_alive, more, _) in jobs.items():
        values = {
            f'state{{state="{state}",': "1+0x99",
            "last_update_timestamp_seconds{": f"0+{60 * is_alive}x99",
        }
        values |= {f"{key}{{": f"{value}+0x99" for key, value in more.items()}
        series += [{"series": f'scaleguard_{key}id="{name}"}}', "values": one} for key, one in values.items()]
    firing = [
        {"labels": f'{{alertname="{alert}",id="{name}"}}', "value": 1}
        for name, (*_, alert) in jobs.items()
        if alert
    ]
    check = {
        "expr": 'sum by (alertname, id) (ALERTS{alertstate="firing"})',
        "eval_time": "90m",
        "exp_samples": firing,
    }
    test = {"interval": "1m", "input_series": series, "promql_expr_test": [check]}
    (tmp_path / "test.yml").write_text(yaml.dump({"rule_files": [str(RULES)], "tests": [test]}))
    promtool("check", "rules", RULES)
    promtool("test", "rules", tmp_path / "test.yml")
