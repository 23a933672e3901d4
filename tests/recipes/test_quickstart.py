import re

from matplotlib.image import imread

import quickstart


def test_it_writes_a_whole_page_and_leaves_no_large_run(micro, tmp_path, monkeypatch, capsys):
    settings = {name: value for name, value in micro.items() if name != "optimizer"} | {"steps": 2}
    for name in ("MEMORY", "QUALITY"):
        monkeypatch.setattr(quickstart, name, settings)
    monkeypatch.setattr("pretraining.comparison.run_in_processes", lambda run, calls, _: [run(*c, 0) for c in calls])
    out = tmp_path / "out"
    assert quickstart.main(["--out", str(out)]) == 0
    page, printed = (out / "index.html").read_text(), capsys.readouterr().out
    assert all(imread(out / image).std() > 0.05 for image in re.findall(r'src="(.*?)"', page))
    assert all(label in printed for label in (*quickstart._MEMORY_RUNS, *quickstart._QUALITY_RUNS))
    assert {path.name for path in out.iterdir()} == {"index.html", "memory.html", "peaks.png", "perplexity"}

    assert quickstart.main(["--out", str(out)]) == 2
    assert "not empty" in capsys.readouterr().err
