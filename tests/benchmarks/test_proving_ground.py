import pytest

from benchmarks import proving_ground
from benchmarks.proving import small_training, studies
from benchmarks.proving.small_jobs import SMALL_JOBS
from benchmarks.proving.small_training import SmallRun
from benchmarks.sweeps import command, search
from benchmarks.sweeps.runs import Results


def matches_of(name):
    report = proving_ground.PUBLISHED[name]
    results = Results(command.RESULTS / report.file)
    missing, found = search.advance(report.study(results), results)
    assert not missing
    return results, found


def test_the_page_shows_the_kept_results_of_todays_defaults():
    page = proving_ground.PAGE.read_text()
    assert "Not measured" not in page
    assert page == proving_ground.filled_page(proving_ground.PAGE, proving_ground.published_table)


@pytest.mark.parametrize("name", ["pretraining", "small-jobs"])
def test_both_sides_of_a_match_have_the_same_two_seeds_or_more(name):
    for adamw, contender in matches_of(name)[1].values():
        assert [run.seed for run in adamw] == [run.seed for run in contender]
        assert len({run.seed for run in adamw}) >= 2


@pytest.mark.parametrize("job", SMALL_JOBS)
def test_each_small_job_learns(job, monkeypatch):
    monkeypatch.setitem(SMALL_JOBS, job, SMALL_JOBS[job]._replace(steps=80, batch_size=8))
    monkeypatch.setattr(small_training, "_EVALUATED", 64)
    still, trained = (small_training.train(SmallRun(job, "decaying", "LeanAdamW", lr))["loss"] for lr in (0, 3e-3))
    assert trained < still


@pytest.mark.parametrize("job", ["tabular", "recommender"])
def test_a_job_that_the_first_rule_lost_ends_near_adamw(job):
    results, matches = matches_of("small-jobs")
    adamw, ours = matches[f"{job}, decaying"]
    worst = max(studies.small_loss(results, run) for run in adamw)
    assert small_training.train(ours[0])["loss"] <= 1.1 * worst


def test_another_optimizer_reuses_adamws_runs():
    report = proving_ground.reports_for(studies.Contender("AdamSN", {"column_guard": True}))["small-jobs"]
    results = Results(command.RESULTS / report.file)
    missing, _ = search.advance(report.study(results), results)
    assert {(run.optimizer, run.options["column_guard"]) for run in missing} == {("AdamSN", True)}


def test_an_unknown_optimizer_is_named(capsys):
    with pytest.raises(SystemExit):
        proving_ground.main(["--optimizer", "Adamm"])
    assert "Adamm" in capsys.readouterr().err
