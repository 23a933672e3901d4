"""The step benchmark's bookkeeping. No test here depends on how long anything takes."""

import json
import subprocess
import sys

import pytest
import torch

import frugal_opt
from benchmarks import step_time
from benchmarks.common.pages import filled_page
from benchmarks.step_timing import contenders, measure, report, shapes
from benchmarks.step_timing.contenders import CONTENDERS, Contender
from frugal_opt.stepping import batched_refresh, refresh

CPU = torch.device("cpu")
OURS = [name for name, contender in CONTENDERS.items() if contender.package == "frugal_opt"]


@pytest.fixture(autouse=True)
def small_shapes(monkeypatch):
    monkeypatch.setitem(shapes.SHAPES, "small", (32, 40, 1, 50))
    monkeypatch.setitem(shapes.SHAPES, "larger", (32, 40, 10, 50))


def run(tmp_path, *arguments):
    path = tmp_path / "a folder" / "results.json"
    assert step_time.main(["--device", "cpu", "--seconds", "0", "--json", str(path), *arguments]) == 0
    return report.read(path)


def test_the_default_shapes_are_fifty_million_parameters_of_layers():
    with torch.device("meta"):
        named = [(name, torch.nn.Parameter(torch.empty(shape))) for name, shape in shapes.named_shapes("50m").items()]
    assert sum(param.numel() for _, param in named) == 50_405_376
    assert shapes.quarter_rank(named) == 256
    optimizer = frugal_opt.AdamSNSM(named)
    records = optimizer._roster.records
    assert [(record.role, record.plan.rule.rank) for record in records if record.param.ndim == 2] == [
        ("matrix", 256)
    ] * 28


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_ours_and_torchs_are_timed(tmp_path, capsys, dtype):
    names = [name for name, contender in CONTENDERS.items() if contender.package in ("frugal_opt", "torch")]
    if not hasattr(torch.optim, "Muon"):
        names.remove("Muon")
    results = run(tmp_path, "--shapes", "small", "--dtype", dtype, "--optimizers", *names)
    (timed,) = (each["optimizers"] for each in results["runs"])
    assert list(timed) == names and all(record["average_ms"] > 0 for record in timed.values())
    assert all(timed[name]["backends"] == ["cpu"] for name in OURS)
    assert [timed[name].get("gap") for name in ("LeanAdamW", "GaLore", "BAdam", "AdamSN")] == [10, 200, 50, None]
    assert results["machine"]["versions"]["torch"] == torch.__version__
    assert capsys.readouterr().out.strip() == report.render(results)


@pytest.mark.parametrize("name", ["LeanAdamW", "AdamSNSM", "Frugal-columns"])
def test_refreshes_are_timed_apart_and_averaged_over_the_gap(name, monkeypatch):
    refresher = batched_refresh if name == "LeanAdamW" else refresh
    clock, real = [0.0], refresher.refresh

    def slow_refresh(*arguments):
        clock[0] += 0.4
        real(*arguments)

    def tick():
        clock[0] += 0.002
        return clock[0]

    monkeypatch.setattr(refresher, "refresh", slow_refresh)
    monkeypatch.setattr(measure, "perf_counter", tick)
    named = shapes.make_parameters("small", CPU, torch.float32)
    record = measure.time_contender(CONTENDERS[name], named, measure.Stopwatch(CPU, 0.01))
    assert (record["step"]["ms"], record["refresh_step"]["ms"]) == (2, 402)
    assert record["average_ms"] == 2 + 400 / record["gap"]


def test_an_absent_or_failing_peer_is_skipped_by_name(tmp_path, capsys, monkeypatch):
    def fail(named):
        raise RuntimeError("no kernel | here\nand a long trace")

    monkeypatch.setitem(CONTENDERS, "torchao", contenders._drop_in("not_installed_anywhere.optim", "AdamW8bit"))
    monkeypatch.setitem(CONTENDERS, "Muon", Contender(fail, "torch"))
    monkeypatch.setitem(CONTENDERS, "FlashOptim", Contender(fail, "torch", gpu_only=True))
    run(tmp_path, "--shapes", "small", "--optimizers", "torchao", "Muon", "FlashOptim", "AdamSN")
    skipped = "Skipped: torchao (not installed), Muon (RuntimeError: no kernel | here), FlashOptim (needs a GPU)."
    assert skipped in capsys.readouterr().out

    monkeypatch.setitem(CONTENDERS, "AdamSN", Contender(fail, "frugal_opt"))
    with pytest.raises(RuntimeError, match="no kernel"):
        run(tmp_path, "--shapes", "small", "--optimizers", "AdamSN")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["galore-torch", "bitsandbytes", "torchao"])
def test_an_installed_peer_runs(tmp_path, name):
    pytest.importorskip(CONTENDERS[name].package)
    results = run(tmp_path, "--shapes", "small", "--optimizers", name)
    assert results["runs"][0]["optimizers"][name]["average_ms"] > 0


def test_several_shapes_show_the_growth(tmp_path):
    results = run(tmp_path, "--shapes", "small", "larger", "--optimizers", "AdamSN")
    before, after = (each["optimizers"]["AdamSN"]["average_ms"] for each in results["runs"])
    assert report.render_growth(results).endswith(f" {after / before:.1f} x |")


@pytest.mark.needs_torch("2.9", "torch.optim.Muon")
def test_muon_takes_turns_with_its_two_optimizers(tmp_path, monkeypatch):
    monkeypatch.setitem(shapes.SHAPES, "50m", shapes.SHAPES["small"])
    (timed,) = run(tmp_path, "--optimizers", "Muon", "LeanMuon")["runs"]
    (target,) = timed["targets"]
    assert target["baseline"] == "Muon"
    assert target["ratio"] == round(timed["optimizers"]["LeanMuon"]["in_turns"]["ratio"], 3)


def test_merging_keeps_each_measurement_whole_until_all_of_it_is_timed_again(tmp_path):
    def merge(*names):
        results = run(tmp_path, "--shapes", "small", "--merge", "--optimizers", *names)
        return [results, *results.pop("later", ())]

    (first,) = merge("AdamW", "AdamSN")
    assert merge("RMSPropSN")[0] == first
    merge("AdamSN")
    kept = merge("RMSPropSN")
    assert [list(each["runs"][0]["optimizers"]) for each in kept] == [["AdamW", "AdamSN"], ["AdamSN"], ["RMSPropSN"]]
    assert report.render_file(tmp_path / "a folder" / "results.json") == "\n\n".join(map(report.render, kept))
    assert len(merge("AdamW", "AdamSN", "RMSPropSN")) == 1


@pytest.mark.parametrize("text", ["", "[]", '{"format_version": 0}', '{"format_version": 1, "host_cost": {}}'])
def test_a_file_that_cannot_be_merged_into_is_refused_and_kept(text, tmp_path, capsys):
    (path := tmp_path / "other.json").write_text(text)
    with pytest.raises(SystemExit):
        step_time.main(["--merge", "--json", str(path)])
    assert "--merge cannot" in capsys.readouterr().err and path.read_text() == text


def test_targets_are_ratios_of_one_run():
    def timed(step, average):
        return {"step": {"ms": step}, "average_ms": average}

    optimizers = {
        "AdamW-fused": timed(10, 10),
        "AdamSN": timed(9, 11),
        "GaLore": timed(20, 26),
        "Frugal": {"skipped": ""},
    }
    measured = {"shapes": "50m", "products": {"ms": 25}, "optimizers": optimizers}

    def ratios(*setting):
        return [(each["optimizer"], each["ratio"], each["met"]) for each in report.measured_targets(*setting, measured)]

    assert ratios("cpu", "float32") == [("AdamSN", 1.1, False), ("GaLore", 1.04, True)]
    assert ratios("cpu", "bfloat16") == []
    in_turns = measured | {"optimizers": optimizers | {"AdamSN": optimizers["AdamSN"] | {"in_turns": {"ratio": 0.45}}}}
    assert report.measured_targets("cpu", "float32", in_turns)[0]["ratio"] == 0.55
    measured["shapes"] = "llama-1b"
    assert ratios("cuda", "bfloat16") == [("AdamSN", 0.9, True), ("GaLore", 2.0, False)]


@pytest.mark.parametrize(
    "arguments", [["--device", "abacus"], ["--shapes", "1t"], ["--json", "."], ["--merge"]], ids=" ".join
)
def test_a_bad_argument_stops_it_before_any_timing(arguments, capsys):
    with pytest.raises(SystemExit):
        step_time.main(arguments)
    assert arguments[0] in capsys.readouterr().err.splitlines()[-1]


def test_the_docs_show_the_stored_results():
    page = step_time.PAGE.read_text(encoding="utf-8")
    assert "<!-- step_time.json -->" in page
    filled = filled_page(step_time.PAGE, lambda name: report.render_file(step_time.RESULTS / name))
    assert filled == page, "run benchmarks/step_time.py --update-docs"


def test_results_of_another_format_are_refused(tmp_path):
    (tmp_path / "old.json").write_text(json.dumps({"format_version": 0}))
    with pytest.raises(ValueError, match=r"old\.json is not in results format"):
        report.render_file(tmp_path / "old.json")


def test_it_runs_from_any_folder_with_the_package_not_installed(tmp_path):
    # Without `site`, no .pth file is read, and so no editable install is seen.
    libraries = [path for path in sys.path if path.endswith("-packages")]
    start = f"import runpy, sys; sys.path += {libraries}; runpy.run_path({step_time.__file__!r}, run_name='__main__')"
    arguments = ["--device", "cpu", "--shapes", "llama-tiny", "--seconds", "0", "--optimizers", "AdamSN"]
    done = subprocess.run([sys.executable, "-ISc", start, *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "| AdamSN" in done.stdout
