"""Lightning's two packages, and trainers that are missing or too old.

Python treats a module that is None in sys.modules as not installed.
"""

import importlib
import sys

import pytest

from tests.integrations.lightning.test_autoload import PACKAGES, fit
from tests.launchers.launching import in_process, only_report

pytestmark = pytest.mark.untimed

TRAINERS = ("lightning", "pytorch_lightning", "ignite")


def uninstall(*packages):
    for name in list(sys.modules):
        if name.partition(".")[0] in packages:
            del sys.modules[name]
    sys.modules.update(dict.fromkeys(packages))


def fit_alone(package):
    uninstall(*(name for name in TRAINERS if not package.startswith(name)))
    return fit(package, "to the trainer")


@pytest.mark.parametrize("package", PACKAGES)
def test_each_package_works_without_the_other_trainers(package, tmp_path):
    in_process(fit_alone, tmp_path, package)
    assert only_report(tmp_path).steps == 8


def fit_with_a_late_import(package):
    late = sys.modules.pop(package)
    importlib.import_module("scaleguard.integrations.lightning")
    sys.modules[package] = late
    from scaleguard.integrations.lightning import ScaleGuardCallback

    assert not issubclass(ScaleGuardCallback, late.Callback)
    assert isinstance(ScaleGuardCallback(), late.Callback)
    return fit(package, "to the trainer")


@pytest.mark.parametrize("package", PACKAGES)
def test_a_package_that_is_imported_after_the_callback_works_too(package, tmp_path):
    in_process(fit_with_a_late_import, tmp_path, package)
    assert only_report(tmp_path).steps == 8


def refusal(integration, missing, versions):
    uninstall(*missing)
    for name, version in versions.items():
        sys.modules[name].__version__ = version
    try:
        importlib.import_module(f"scaleguard.integrations.{integration}")
    except ImportError as error:
        return str(error)
    return None


@pytest.mark.parametrize(
    ("integration", "missing", "versions", "said"),
    [
        ("lightning", TRAINERS[:2], {}, "pip install 'scaleguard[lightning]'"),
        ("ignite", ["ignite"], {}, "pip install 'scaleguard[ignite]'"),
        ("lightning", [], dict.fromkeys(PACKAGES, "2.1.4"), "lightning 2.2 or newer, and this is 2.1.4"),
        ("lightning", [], {"torch": "2.3.1+cu121"}, "torch 2.4 or newer, and this is 2.3.1+cu121"),
        ("ignite", [], {"torch": "1.13.0"}, "pip install --upgrade 'torch>=2.4'"),
        ("ignite", [], {"ignite": "0.4.9"}, "or newer, and this is 0.4.9"),
    ],
)
def test_a_missing_or_old_library_is_named(integration, missing, versions, said, tmp_path):
    assert said in in_process(refusal, tmp_path, integration, missing, versions)[0]


def test_a_nightly_torch_is_new_enough(tmp_path):
    assert in_process(refusal, tmp_path, "ignite", [], {"torch": "2.10.0a0+git1234567"})[0] is None


def fit_with_the_old_one():
    sys.modules["pytorch_lightning"].__version__ = "1.9.5"
    return fit("pytorch_lightning", "appended")


def test_an_old_package_beside_a_new_one_is_refused_when_it_trains(tmp_path):
    _, output = in_process(fit_with_the_old_one, tmp_path)
    assert "pytorch-lightning 2.2 or newer, and this is 1.9.5" in output and not list(tmp_path.iterdir())
