import json
import platform

import pytest

from benchmarks import memory

on_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the peak is read with glibc's allocator")
SMALL = dict(zip(memory.LLAMA_SIZES, (512, 1376, 8, 4), strict=True), vocab_size=6_656)


def test_the_docs_show_the_kept_results():
    page = memory.PAGE.read_text(encoding="utf-8")
    assert all(table in page for table in memory.tables(json.loads(memory.RESULTS.read_bytes())).values())


@on_glibc
def test_a_setting_is_measured_in_its_own_process(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(memory, "SIZES", memory.SIZES | SMALL)
    memory.main(["--settings", "AdamW-mixed", "--json", str(tmp_path / "memory.json")])
    row = json.loads((tmp_path / "memory.json").read_text())["optimizers"]["AdamW-mixed"][memory.MODEL]
    assert row["estimate_bytes"] == pytest.approx(row["peak_bytes"], rel=0.1)
    assert "| `AdamW-mixed` " in capsys.readouterr().out


@on_glibc
@pytest.mark.slow
def test_lean_adamw_trains_in_two_and_a_half_bytes_a_parameter():
    row = memory.measure_process("LeanAdamW-backward")
    assert row["peak_bytes"] <= 2.5 * row["parameters"]
