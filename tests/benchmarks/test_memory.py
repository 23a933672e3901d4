import json
import platform

import pytest

from benchmarks import memory

on_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the peak is read with glibc's allocator")
QUICK = ("qwen3_moe", "gpt_oss", "deepseek_v3", "gemma3")


@pytest.mark.parametrize(
    "family", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in memory.FAMILIES]
)
def test_a_familys_estimate_is_what_profile_measures(family):
    pytest.importorskip("transformers", minversion="5")
    row = memory.profile_family(family, memory.WORKLOADS["float32"]._replace(seq_len=160, batch_size=1, device="cpu"))
    assert row["estimate_bytes"] == pytest.approx(row["peak_bytes"], rel=0.05)


def test_the_docs_show_the_kept_results():
    page = memory.PAGE.read_text(encoding="utf-8")
    assert all(table in page for table in memory.tables(json.loads(memory.RESULTS.read_bytes())).values())


@on_glibc
def test_a_setting_is_measured_in_its_own_process(tmp_path, capsys):
    memory.main(["--models", "19m", "--settings", "AdamW-mixed", "--families", "--json", str(tmp_path / "memory.json")])
    row = json.loads((tmp_path / "memory.json").read_text())["optimizers"]["AdamW-mixed"]["19m"]
    assert row["estimate_bytes"] == pytest.approx(row["peak_bytes"], rel=0.1)
    assert "| `AdamW-mixed` " in capsys.readouterr().out


@on_glibc
@pytest.mark.slow
def test_lean_adamw_trains_in_two_and_a_half_bytes_a_parameter():
    row = memory.measure_process("194m", "LeanAdamW-backward", "cpu")
    assert row["peak_bytes"] <= 2.5 * row["parameters"]
