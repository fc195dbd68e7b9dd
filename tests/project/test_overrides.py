"""`refinecap study -S` values, checked against what DVC writes to params.yaml."""

import random

import pytest
import yaml
from dvc.utils.hydra import apply_overrides as apply_dvc_overrides
from dvc.utils.hydra import to_hydra_overrides

from refinecap.errors import UserError
from refinecap.params import Params, load_params
from refinecap.project.dvc_cli import capture_dvc_output
from refinecap.project.overrides import apply_overrides, format_dvc_overrides
from refinecap.project.study import _compute_experiment_hash, _parse_overrides


def apply_through_dvc(tmp_path, key, text):
    path = tmp_path / "params.yaml"
    path.write_text("xe: {start_from: null}\nscst: {rewards: {CIDEr-D: 1.0}}\n")
    params = apply_overrides(Params(), {key: text})
    overrides = format_dvc_overrides(params, [key])
    assert not any(override.is_sweep_override() for override in to_hydra_overrides(overrides))
    apply_dvc_overrides(path, overrides)
    assert load_params(path) == params
    return params


@pytest.mark.parametrize(
    "path",
    ["a,b/m", "[old]/m", "runs (1)/m", "a #1: {b}", "é/猫", "it's", "a=b", "${HOME}", "007", "a\\"],
)
def test_path_is_taken_literally(tmp_path, path):
    assert apply_through_dvc(tmp_path, "xe.start_from", path).xe.start_from == path


def test_random_paths_are_taken_literally(tmp_path):
    rng = random.Random(0)
    for _ in range(60):
        path = "m" + "".join(rng.choices([*"\\'\",[]{}$ :#é", "${"], k=6))
        assert apply_through_dvc(tmp_path, "xe.start_from", path).xe.start_from == path


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("xe.start_from", "null", None),
        ("xe.start_from", "'a,b'", "a,b"),
        ("xe.lr", "5e-5", 0.00005),
        ("model.refine", "false", False),
        ("model.encoder_options", "{sizes: [1, 'a,b']}", {"sizes": [1, "a,b"]}),
    ],
)
def test_value_is_written_with_its_type(tmp_path, key, text, expected):
    apply_through_dvc(tmp_path, key, text)
    section, name = key.split(".")
    actual = yaml.safe_load((tmp_path / "params.yaml").read_bytes())[section][name]
    assert (float(actual) if key == "xe.lr" else actual) == expected


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("scst.rewards.BLEU-4", "0.5", {"CIDEr-D": 1, "BLEU-4": 0.5}),
        ("scst.rewards", "{BLEU-4: 1}", {"BLEU-4": 1}),
    ],
)
def test_mapping_is_extended_or_replaced(tmp_path, key, text, expected):
    assert apply_through_dvc(tmp_path, key, text).scst.rewards == expected


def test_experiment_hash_follows_only_extensions_in_use(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assignments = ["evidence:model.encoder=located", "+scst.rewards.short=1"]
    assignments.append("evidence:+model.encoder_options.slot_count=4")
    overrides = _parse_overrides(["plain", "evidence"], assignments)
    variant_params = [apply_overrides(Params(), values) for values in overrides.values()]
    (tmp_path / "extensions").mkdir()
    expected_changes = {"located": [False, True], "short": [True, True], "unused": [False, False]}
    for name in expected_changes:
        (tmp_path / f"extensions/{name}.py").touch()
    for name, expected in expected_changes.items():
        old_hashes = {_compute_experiment_hash(params, []) for params in variant_params}
        (tmp_path / f"extensions/{name}.py").write_text("EDITED = True\n")
        new_hashes = [_compute_experiment_hash(params, []) for params in variant_params]
        assert [new_hash not in old_hashes for new_hash in new_hashes] == expected


def test_dvc_failure_includes_its_message(tmp_path):
    with pytest.raises(UserError, match="not inside of a DVC repository"):
        capture_dvc_output(tmp_path, "exp", "run", "--queue")
