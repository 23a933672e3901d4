"""`frugal-opt check`. tests/test_packaging.py runs it whole, from a wheel."""

import itertools

import pytest

import frugal_opt
from frugal_opt import check, cli
from frugal_opt.kernels import cpu_jobs


@pytest.fixture
def run(tmp_path, monkeypatch, fresh_verdicts):
    monkeypatch.setitem(check._MODELS, "toy", {"hidden_size": 32, "intermediate_size": 43, "vocab_size": 64})
    monkeypatch.setattr(check, "_TIMED_STEPS", 1)
    monkeypatch.setattr(check, "_TIMED_LAYERS", 1)
    for module in (check, check.proof):
        monkeypatch.setitem(module._SIZES, "cuda", (16, 72, 8))
    monkeypatch.setitem(check._REPEATS, "cuda", 1)
    path = tmp_path / "report.md"
    return lambda: (cli.main(["check", "--model", "toy", "--out", str(path)]), path.read_text())


@pytest.mark.parametrize("card", ["sm_75", pytest.param("sm_90", marks=pytest.mark.slow)])
def test_it_passes_on_a_card(run, cuda, card, monkeypatch):
    cuda(card, interpreted=True)
    if card == "sm_75":  # the interpreter takes a minute for them all
        monkeypatch.setattr(check, "CLASSES", {"RMSPropSN": frugal_opt.RMSPropSN})
        monkeypatch.delitem(check._PARTS, check._times)
    code, report = run()
    assert code == 0 and f"Stand-in {card}" in report and "row_norm_kernel" in report, report
    assert f"## {'float16' if card == 'sm_75' else 'bfloat16'} weights" in report


@pytest.mark.parametrize(
    ("is_hit", "finding"),
    [
        (lambda job, call: True, "failed at first use"),
        (lambda job, call: job.view.shape[1] > 100 and call % 2, " of 5 |     NO"),
        (lambda job, call: job.view.shape[1:] == (64, 32), "cpu |       0.1"),
    ],
    ids=["always", "a race", "only at a model's shapes"],
)
def test_a_kernel_that_leaves_out_a_row_fails_it(run, is_hit, finding, monkeypatch):
    pack, calls = cpu_jobs.pack, itertools.count()

    def wrong(job, *rest):
        struct = pack(job, *rest)
        struct.view.rows -= is_hit(job, next(calls))
        return struct

    monkeypatch.setattr(cpu_jobs, "pack", wrong)
    monkeypatch.setattr(check, "CLASSES", {"RMSPropSN": frugal_opt.RMSPropSN})
    monkeypatch.delitem(check._PARTS, check._times)
    code, report = run()
    assert code == 1 and finding in report and "FAILED" in report, report


@pytest.mark.parametrize(
    ("flags", "message"), [(["--device", "cuda:7"], "GPUs that torch sees"), (["--out", "/"], "Name another file")]
)
def test_bad_flags_are_refused_before_any_work(flags, message, capsys):
    with pytest.raises(SystemExit):
        cli.main(["check", *flags])
    assert message in capsys.readouterr().err
