from pathlib import Path

import pytest

from scaleguard import ScaleGuardError
from scaleguard.live.options import Options, read_options, switched
from scaleguard.live.unread import unread_variables


@pytest.mark.parametrize(
    ("option", "text", "value"),
    [
        ("output_dir", "/runs/a b", Path("/runs/a b")),
        ("output_dir", "~/runs", Path.home() / "runs"),
        ("hang_timeout", " 2.5 ", 2.5),
        ("batch_size", "32", 32),
        ("warmup_steps", "0", 0),
        ("sinks", "tensorboard, clearml", ("tensorboard", "clearml")),
        ("sinks", "None", ()),
        ("summary", "off", False),
        ("ignore", "straggler,hang", ("straggler", "hang")),
        ("thresholds", "warning=0.2,straggler.critical=1", (("warning", 0.2), ("straggler.critical", 1.0))),
        ("baseline", "earlier-run", "earlier-run"),
        ("max_disk_mb", "1e3", 1000.0),
        ("store", "node0:29600", "node0:29600"),
    ],
)
def test_a_variable_sets_its_option(option, text, value):
    assert getattr(read_options({}, {f"SCALEGUARD_{option.upper()}": text}), option) == value


def test_an_argument_beats_its_variable_even_when_it_is_falsy():
    variables = {"SCALEGUARD_SUMMARY": "1", "SCALEGUARD_WARMUP_STEPS": "x", "SCALEGUARD_SINKS": "clearml"}
    options = read_options({"summary": False, "warmup_steps": 0, "sinks": []}, variables)
    assert (options.summary, options.warmup_steps, options.sinks) == (False, 0, ())


def test_an_empty_variable_keeps_the_default_and_the_folder_is_fixed_at_once():
    options = read_options({}, {"SCALEGUARD_OUTPUT_DIR": "", "SCALEGUARD_HANG_TIMEOUT": " "})
    assert options == Options(output_dir=Path.cwd() / "scaleguard_logs")


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("output_dir", "s3://bucket/runs"),
        ("output_dir", 7),
        ("hang_timeout", 0),
        ("hang_timeout", float("nan")),
        ("hang_timeout", "soon"),
        ("batch_size", 2.5),
        ("batch_size", True),
        ("warmup_steps", -1),
        ("sinks", "visdom"),
        ("summary", "maybe"),
        ("thresholds", {"warning": 20}),
        ("thresholds", "warning=high"),
        ("max_disk_mb", -1),
        ("store", "node0"),
        ("store", "node0:70000"),
    ],
)
def test_a_wrong_value_is_quoted_under_the_name_it_came_by(option, value):
    with pytest.raises(ScaleGuardError) as error:
        read_options({option: value}, {})
    assert str(error.value).startswith(f"{option}={value!r}: ")
    if option != "output_dir" or isinstance(value, str):
        variable = f"SCALEGUARD_{option.upper()}"
        with pytest.raises(ScaleGuardError) as error:
            read_options({}, {variable: str(value)})
        assert str(error.value).startswith(f"{variable}={str(value)!r}: ")


@pytest.mark.parametrize("given", [{"ignore": ["stragler"]}, {"thresholds": {"stragler.warning": 0.2}}])
def test_a_misspelt_rule_is_refused_with_the_right_name(given):
    with pytest.raises(ScaleGuardError, match=r"stragler.*straggler"):
        read_options(given, {})


@pytest.mark.parametrize(
    ("text", "state"), [("1", True), (" True", True), ("0", False), ("OFF", False), ("", None), ("2", None)]
)
def test_the_switch(text, state):
    assert switched({"SCALEGUARD": text}) is state


def test_once_switched_off_no_variable_can_stop_the_job():
    variables = {"SCALEGUARD": "0", "SCALEGUARD_HANG_TIMEOUT": "soon", "SCALEGUARD_OUTPUTDIR": "runs"}
    assert read_options({}, variables).hang_timeout == Options.hang_timeout
    assert not list(unread_variables(variables))


def test_variables_without_effect_are_pointed_out_but_not_those_of_a_kubernetes_service():
    theirs = dict.fromkeys(["SCALEGUARD_PORT", "SCALEGUARD_SERVICE_HOST", "SCALEGUARD_SERVICE_PORT"], "x")
    switch, misspelt = unread_variables({"SCALEGUARD": "enable", "SCALEGUARD_OUTPUTDIR": "runs"} | theirs)
    assert "'enable'" in switch and "Did you mean SCALEGUARD_OUTPUT_DIR?" in misspelt


@pytest.mark.parametrize(
    ("variable", "meant"),
    [
        ("SCALEGUARD_DISABLE", "Did you mean SCALEGUARD=0?"),
        ("SCALEGUARD_ENABLED", "Did you mean SCALEGUARD=1 or"),
        ("SCALEGUARD_DIR", "Did you mean SCALEGUARD_OUTPUT_DIR?"),
        ("SCALEGUARD_LOG_DIR", "Did you mean SCALEGUARD_OUTPUT_DIR?"),
        ("SCALEGUARD_TIMEOUT", "Did you mean SCALEGUARD_HANG_TIMEOUT?"),
        ("scaleguard_name", "Did you mean SCALEGUARD_NAME?"),
        ("SCALE_GUARD", "Did you mean SCALEGUARD?"),
        ("SCALEGUARD_COLOUR", "The variables are SCALEGUARD_NAME, "),
    ],
)
def test_every_unknown_variable_of_ours_is_pointed_out_without_its_value(variable, meant):
    [said] = unread_variables({variable: "a secret", "SCALEGUARD_STOP_AFTER": "5"})
    assert said.startswith(f"{variable} has no effect. {meant}") and "secret" not in said


@pytest.mark.parametrize("rule", ["", "straggler."])
def test_thresholds_in_the_wrong_order_are_refused_with_the_right_one(rule):
    with pytest.raises(ScaleGuardError, match=f"Did you mean {rule}warning=0.2,{rule}critical=0.5"):
        read_options({}, {"SCALEGUARD_THRESHOLDS": f"{rule}critical=0.2,{rule}warning=0.5"})
    assert read_options({"thresholds": {"critical": 0.2, "straggler.warning": 0.5}}, {}).thresholds
