import json
import platform

import pytest

from benchmarks import memory
from benchmarks.peak_memory import tables
from benchmarks.peak_memory.estimates import estimate
from benchmarks.peak_memory.settings import DEFAULT_MODELS, LARGE_VOCABULARIES, MODELS, SETTINGS, llama

on_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the peak is read with glibc's allocator")


@pytest.fixture
def results():
    return json.loads(memory.RESULTS.read_text())


def test_the_kept_results_cover_the_peers_and_agree_with_todays_estimate(results):
    rows = {(row["model"], row["setting"]): row for row in results["rows"]}
    small, large = (rows[model, "AdamW"]["parameters"] for model in DEFAULT_MODELS)
    assert large >= 150e6
    assert large / small == pytest.approx(10, rel=0.02)
    assert results["models"] == {model: MODELS[model] for model in DEFAULT_MODELS + LARGE_VOCABULARIES}
    peers = [name for name, setting in SETTINGS.items() if setting.package != "frugal_opt"]
    assert {(model, name) for model in DEFAULT_MODELS for name in [*peers, "LeanAdamW-backward"]} <= rows.keys()
    for (model, name), row in rows.items():
        if not SETTINGS[name].default_allocator:
            expected = estimate(SETTINGS[name], MODELS[model], "cpu").peak_bytes
            assert expected == pytest.approx(row["peak_bytes"], rel=tables.TOLERANCE), (model, name)


def test_the_docs_show_the_kept_results_and_todays_estimates():
    assert memory.filled_page() == memory.PAGE.read_text(encoding="utf-8")


@pytest.mark.parametrize("model", LARGE_VOCABULARIES)
def test_with_a_large_vocabulary_the_estimate_is_within_a_twentieth(model, results):
    peaks = {row["setting"]: row["peak_bytes"] for row in results["rows"] if row["model"] == model}
    assert MODELS[model]["vocab_size"] == 128_256 and "chunked-loss" in peaks
    for name, peak in peaks.items():
        assert estimate(SETTINGS[name], MODELS[model], "cpu").peak_bytes == pytest.approx(peak, rel=0.05), name


def test_stepping_in_backward_was_measured_within_two_and_a_half_bytes_a_parameter(results):
    rows = {row["setting"]: row for row in results["rows"] if row["model"] == "194m"}
    for name in ("LeanAdamW-backward", "LeanAdamW-backward-default-allocator"):
        assert rows[name]["peak_bytes"] <= 2.5 * rows[name]["parameters"]


@on_glibc
def test_a_setting_is_measured_in_its_own_process(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(MODELS, "small", llama(256, 688, 3, 8000))
    assert memory.main(["--models", "small", "--settings", "AdamW", "--json", str(tmp_path / "memory.json")]) == 0
    (row,) = json.loads((tmp_path / "memory.json").read_text())["rows"]
    assert row["state_bytes"] == row["estimated_state_bytes"]
    assert row["estimate_bytes"] == pytest.approx(row["peak_bytes"], rel=tables.TOLERANCE)
    assert "| `AdamW` " in capsys.readouterr().out


@on_glibc
@pytest.mark.slow
@pytest.mark.parametrize("setting", ["LeanAdamW-backward", "LeanAdamW-backward-default-allocator"])
def test_lean_adamw_trains_in_two_and_a_half_bytes_a_parameter(setting):
    row = memory.measure(setting, MODELS["194m"], "cpu")
    assert row["peak_bytes"] <= 2.5 * row["parameters"]
