"""`sfi-gguf bench` and `sfi-gguf eval`: their arithmetic, and a small run of each. No test asserts a speed."""

import json
from contextlib import closing
from dataclasses import replace

import ablations
import numpy as np
import pytest
import tiny_models
from engine_tools import load, open_feeder

from sfi_gguf import Model, SfiConfig
from sfi_gguf.cli import bench as bench_command
from sfi_gguf.cli import eval as eval_command
from sfi_gguf.cli.main import main
from sfi_gguf.engine.context import Context
from sfi_gguf.engine.footprint import Bytes, Footprints
from sfi_gguf.measure import corpus, loading
from sfi_gguf.measure.bench import report as bench_report
from sfi_gguf.measure.bench import run as bench
from sfi_gguf.measure.bench import shapes
from sfi_gguf.measure.bench.timing import Engine, Step, Timing
from sfi_gguf.measure.eval import estimates, policies, scorecard
from sfi_gguf.measure.eval.tasks import Case, Document
from sfi_gguf.measure.eval.trials import Trials
from sfi_gguf.policy import Kind
from sfi_gguf.runtime import native
from sfi_gguf.runtime.host import Ram
from sfi_gguf.runtime.weights import Weights, llama_cpp

TINY_SHAPE = shapes.Shape(
    architecture="qwen3", layers=2, width=64, feed_forward=64, heads=8, head_size=32, vocabulary=9000
)


@pytest.fixture
def prompts(tmp_path, monkeypatch):
    monkeypatch.setattr("sfi_gguf.cli.eval.eval_cache_folder", lambda: tmp_path / "prompts")
    return tmp_path / "prompts"


pytestmark = pytest.mark.usefixtures("prompts")


def test_ratios_are_against_stocks_best_setting_and_the_limit_follows_the_bytes_read():
    def timing(*steps, **fields):
        return [
            Timing(
                steps=[Step(seconds, 0.9 * seconds, Kind[kind.upper()]) for seconds, kind in steps],
                operations=2000,
                **fields,
            )
        ]

    results = {
        Engine("sfi", SfiConfig()): timing(
            *[(0.02, "fast")] * 3, (0.14, "slow"), bytes_read=4e8, kv_bytes=10, sfi_bytes=1
        ),
        Engine("dense", SfiConfig.dense()): timing((0.1, "dense"), prompt_speeds={30: 60.0}, bytes_read=1e9),
        bench.STOCK[0]: timing((0.4, "dense"), prompt_speeds={30: 20.0}),
        bench.STOCK[1]: timing((1.6, "dense"), prompt_speeds={30: 30.0}),
    }
    sfi, dense, *_ = bench.summarize(32768, results, bandwidth=1e10, peak=1e6)["engines"]
    expected = {"tokens_per_second": 20, "ratio": 8, "limit_tokens_per_second": 25, "share_of_limit": 0.8}
    expected |= {"reading_limit": 500}
    expected |= {"slow_share": 0.25, "median_ms": 20, "slow_step_ms": 140, "python_share": 0.1, "sfi_memory_share": 0.1}
    assert {key: sfi[key] for key in expected} == pytest.approx(expected)
    assert dense["prompt"] == [{"batch": 30, "tokens_per_second": 60.0, "ratio": 2.0}]


@pytest.mark.parametrize("tied", [True, False])
def test_a_tokens_work_has_every_matrix_once_and_no_table_that_it_only_looks_up(tmp_path, tied):
    path = shapes.write_model(tmp_path / "shape.gguf", replace(TINY_SHAPE, tied=tied), "a text")
    in_layers, in_norms = 2 * (4 * 64 * 256 + 3 * 64 * 64), 2 * (2 * 64 + 2 * 32) + 64
    with closing(Weights(path)) as weights:
        assert weights.work.operations == in_layers + 2 * (2 * 64 * 256)  # one layer, and K and V
        assert weights.work.weight_bytes == (in_layers + 9000 * 64) * 18 // 32 + 4 * in_norms


@pytest.mark.slow
def test_a_shape_reads_text_as_words(tmp_path):
    text = corpus.prose()[:20_000]
    llm = load(shapes.write_model(tmp_path / "shape.gguf", TINY_SHAPE, text))
    tokens = llm.tokenize(text.encode(), add_bos=False)
    assert llm.detokenize(tokens).decode().strip() == text.strip()
    assert 1.0 < len(tokens) / len(text.split()) < 1.6
    assert tuple(shapes.SHAPES) == bench_command.SHAPES


@pytest.mark.slow
@pytest.mark.parametrize("read", ["none", "all"])
def test_bench_times_every_engine(tmp_path, capsys, read):
    model = shapes.write_model(tmp_path / "shape.gguf", TINY_SHAPE, corpus.prose())
    options = ["--depth", "3000", "-n", "60", "--rounds", "1", "--batch", "8", "--read", read, "--json"]
    assert main(["bench", str(model), *options, "--plot", str(tmp_path / "speed.png")]) == 0
    report = json.loads(capsys.readouterr().out)
    sfi, dense, off, on = report["depths"][0]["engines"]
    assert (sfi["steps"], dense["slow_share"], max(off["ratio"], on["ratio"])) == (60, 0, 1)
    assert sfi["slow_share"] == 1 / 60
    assert [bool(row["read_seconds"]) for row in (sfi, dense, off, on)] == [read == "all"] * 3 + [False]
    assert ("filled in place" in bench_report.render(report)) == (read == "none")
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_bench_times_other_policies_beside_the_default(tiny, capsys):
    options = ["--depth", "3000", "-n", "70", "--rounds", "1", "--batch", "0", "--policies", "no-scout", "--json"]
    assert main(["bench", str(tiny()), *options]) == 0
    sfi, other, dense, *_ = json.loads(capsys.readouterr().out)["depths"][0]["engines"]
    assert (sfi["engine"], other["engine"], dense["engine"]) == ("sfi", "no-scout", "dense")
    assert other["slow_share"] > sfi["slow_share"]


@pytest.mark.slow
def test_bench_and_eval_drive_a_context_as_a_chat_does(tiny, monkeypatch):
    made, make_context = [], native.make_context

    def note(model, params, sfi, *more):
        if sfi:
            made.append({name: getattr(params, name) for name in ("n_batch", "n_ubatch", "n_threads", "swa_full")})
        return make_context(model, params, sfi, *more)

    monkeypatch.setattr(native, "make_context", note)
    monkeypatch.setattr(bench, "in_own_process", lambda function, argument: function(argument))
    with Model(tiny()) as model:
        model.complete("Hello", max_tokens=1).result()
    chats = made.pop()
    assert main(["eval", str(tiny()), "--depth", "1500", "--tasks", "prose", "--tokens", "4"]) == 0
    assert made.pop() == chats
    assert main(["bench", str(tiny()), "--depth", "64", "-n", "4", "--rounds", "1"]) == 0
    assert made.pop() == chats


@pytest.mark.parametrize("fits", [True, False])
@pytest.mark.slow
def test_weights_that_do_not_fit_are_paged(tiny, monkeypatch, capsys, fits):
    loads, load_model, measure = [], llama_cpp.llama_model_load_from_file, Footprints.measure

    def note(path, params):
        if not (params.no_alloc or params.vocab_only):
            loads.append(params.use_extra_bufts)
        return load_model(path, params)

    monkeypatch.setattr(llama_cpp, "llama_model_load_from_file", note)
    monkeypatch.setattr(Footprints, "measure", lambda *args: measure(*args)._replace(weights=Bytes(16 << 30, 0)))
    monkeypatch.setattr(loading, "ram", lambda: Ram(64 << 30, (32 if fits else 16) << 30))
    monkeypatch.setattr(bench, "in_own_process", lambda function, argument: function(argument))
    monkeypatch.setattr(bench.machine, "read_bandwidth", lambda _: 1e10)
    assert main(["eval", str(tiny()), "--depth", "1500", "--tasks", "prose", "--tokens", "4"]) == 0
    assert main(["bench", str(tiny()), "--depth", "64", "-n", "4", "--rounds", "1", "--batch", "0"]) == 0
    assert (set(loads), capsys.readouterr().err.count("may be slow")) == ({fits}, 0 if fits else 2)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["bench", "MODEL", "--depth", "2000000000"], "GB is free"),
        (["bench", "MODEL", "--shape", "qwen3-4b"], "not allowed with"),
        (["bench", "--depth", "8k"], "'8k' is not a whole number"),
        (["bench", "--kv", "q5"], "not one of f16"),
        (["bench", "--plot", "speed.txt"], ".png"),
        (["bench", "BLOOM", "--depth", "64", "--rounds", "1"], "ALiBi"),
        (["eval", "MODEL", "--depth", "9000"], "trained on 4,096"),
        (["eval", "MODEL", "--depth", "300"], "1,200 or more"),
        (["eval", "MODEL", "--depth", "2500", "--text", "SHORT"], "longer --text"),
        (["eval", "BLOOM", "--depth", "2500"], "ALiBi"),
    ],
)
@pytest.mark.slow
def test_a_run_that_cannot_work_is_refused_in_one_line(tiny, tmp_path, capfd, arguments, cause):
    (tmp_path / "short.txt").write_text("A short text. It has two sentences.")
    names = {"MODEL": tiny(), "BLOOM": tiny("bloom"), "SHORT": tmp_path / "short.txt"}
    assert main([str(names.get(argument, argument)) for argument in arguments]) != 0
    (line,) = capfd.readouterr().err.splitlines()
    assert cause in line


def test_estimates():
    assert estimates.kl_divergence(np.log([0.5, 0.5]) + 7, np.log([0.9, 0.1])) == pytest.approx(0.5108, abs=1e-4)
    wilson = estimates.proportion([True] * 8 + [False] * 2)
    assert (wilson.value, wilson.low, wilson.high, wilson.n) == pytest.approx((0.8, 0.490, 0.943, 10), abs=1e-3)
    # Twenty groups that agree within themselves are twenty samples, not two hundred.
    grouped = estimates.bootstrap([[i % 2] * 10 for i in range(20)])
    assert (grouped.value, grouped.n, grouped.high - grouped.low) == pytest.approx((0.5, 200, 0.44), abs=0.06)
    assert estimates.looping([*range(200), *list(range(1000, 1020)) * 10]) == [False, False, False, True]


def test_compared_policies_have_the_budgets_that_they_claim():
    cut, paper_cut = (ablations.ablations(7000)[name] for name in ("cut", "paper-cut"))
    assert (cut.recent, cut.echo, cut.scout) == (54, 54, 437)
    assert paper_cut.selected(7000) == 54 + 437
    assert policies.CONFIGS["paper-matched"].selected(7000) == SfiConfig().echo + SfiConfig().scout
    assert all(map(policies.named, eval_command.POLICIES))


def test_an_ablation_runs_beside_a_policy_of_eval(tiny, capsys):
    options = ["--depth", "1500", "--tasks", "prose", "--tokens", "8", "--policies", "cut,default", "-t", "1", "--json"]
    assert ablations.main([str(tiny()), *options]) == 0
    rows = json.loads(capsys.readouterr().out)["results"][-1]["policies"]
    assert rows["cut"]["value"] < rows["default"]["value"] / 2


def test_questions_after_one_earlier_turn_share_it_and_get_the_same_logits(tiny):
    config = SfiConfig(min_selected=32, max_selected=32, recent=16, echo=16, scout=0)
    prompt, reply, first, second = np.split(np.random.default_rng(0).integers(10, 200, 350), [300, 310, 330])
    evaluated = []
    feeder = open_feeder(tiny(), config, on_tokens=evaluated.append)

    def answer(question):
        evaluated.clear()
        feeder.begin_after(prompt.tolist(), reply.tolist(), question.tolist(), config)
        return np.array([row.copy() for row, _ in feeder.steps([11, 12, 13])])

    alone = answer(second)
    answer(first)
    assert np.array_equal(answer(second), alone)
    assert evaluated == [19, 1, 1, 2]
    feeder.begin(prompt.tolist(), SfiConfig.dense())
    answer(second)
    assert evaluated == [15, 1, 1, 9, 19, 1, 1, 2]


@pytest.mark.parametrize(("written", "right"), [("A: 12, 34", 1), ("A. 12; 34", 1), ("A: 13, 34", 0), ("A: 12, 35", 0)])
def test_only_the_answers_in_a_reply_are_scored(tiny, monkeypatch, written, right):
    feeder = open_feeder(tiny())
    trials = Trials(feeder.weights, {"f16": feeder}, [], scorecard.Scorecard())
    rows = np.eye(feeder.weights.n_vocab)[trials.tokenize(written)[1:]]
    monkeypatch.setattr(trials, "_feed", lambda *_: ((row, False) for row in rows))
    trials.ask(Document("Text.", (), "", "prose"), [Case("multi-value", "Which?", "A:", " 12", ((",", " 34"),))])
    assert trials.n_right("multi-value") == right


@pytest.mark.parametrize(("stop_at", "status", "asked"), [(None, 0, [3, 3]), (4, 130, [2, 1])])
def test_eval_ends_a_task_with_enough_cases_and_reports_after_ctrl_c(tiny, monkeypatch, capsys, stop_at, status, asked):
    cases = set()

    def mark(self, policy, document, case):
        cases.add(case)
        if len(cases) == stop_at and policy == policies.DENSE:
            raise KeyboardInterrupt
        return [True], [False], [np.zeros(2)]

    monkeypatch.setattr(Trials, "_mark", mark)
    options = ["--depth", "3000", "--documents", "3", "--cases", "2", "--enough", "3", "--tasks", "needle,paraphrase"]
    assert main(["eval", str(tiny()), *options, "-t", "1", "--json"]) == status
    report = json.loads(capsys.readouterr().out)
    counts = [result["policies"] for result in report["results"] if result["measure"] == "exact match"]
    assert [[count[policy]["n"] for count in counts] for policy in report["policies"]] == [asked] * 3
    assert ("stopped early" in scorecard.render(report)) == bool(stop_at)


@pytest.mark.slow
def test_eval_keeps_a_documents_kv_between_runs(tiny, prompts, monkeypatch, capsys):
    read, decode = [], Context.decode
    monkeypatch.setattr(
        Context, "decode", lambda self, tokens, *a, **k: read.extend(tokens) or decode(self, tokens, *a, **k)
    )

    def run(*options):
        read.clear()
        assert (
            main(["eval", str(tiny()), "--depth", "2500", "--tasks", "prose", "--tokens", "20", "--json", *options])
            == 0
        )
        return json.loads(capsys.readouterr().out)["results"][0]["policies"]["default"]["value"], len(read)

    uncached = run("--no-cache")
    assert not prompts.exists()
    assert run() == uncached
    kl, n_read = run()
    assert kl == pytest.approx(uncached[0], rel=0.05)
    assert n_read < 100 < 2400 < uncached[1]


def test_at_32k_nothing_is_cut():
    assert ablations.cut(32768) == SfiConfig()


def test_an_evaluation_leaves_room_for_a_templates_own_system_prompt(tmp_path, monkeypatch):
    monkeypatch.setattr(tiny_models, "CHAT_TEMPLATE", "Be helpful. " * 60 + tiny_models.CHAT_TEMPLATE)
    model = tiny_models.write_model(tmp_path / "wordy.gguf", "llama")
    assert main(["eval", str(model), "--depth", "1500", "--tasks", "prose", "--tokens", "400", "--no-cache"]) == 0


@pytest.mark.slow
def test_each_policy_of_an_evaluation_runs_with_its_own_scout(tiny, capsys):
    options = ["--depth", "12288", "--tasks", "prose", "--tokens", "30", "--policies", "fast,default", "--json"]
    assert main(["eval", str(tiny(n_ctx_train=20480)), *options]) == 0
    rows = json.loads(capsys.readouterr().out)["results"][-1]["policies"]
    assert 512 < 12288 * (rows["default"]["value"] - rows["fast"]["value"]) < 2048


def test_a_text_shorter_than_the_long_reply_is_given_whole(tiny, tmp_path, capsys):
    (tmp_path / "short.txt").write_text("The coast was long. " * 4)
    options = ["--depth", "1500", "--tasks", "long-reply", "--reply", "200", "--text", str(tmp_path / "short.txt")]
    assert main(["eval", str(tiny()), *options, "-t", "1", "--json"]) == 0
    results = {result["measure"]: result["policies"] for result in json.loads(capsys.readouterr().out)["results"]}
    assert 0 < results["mean KL, quarter 4 of given text"]["default"]["n"] < 200 // 16
    assert results["that quarter on fast steps"]["default"]["value"] == 0


def test_eval_reports_every_task_on_a_real_model(smol, capsys):
    options = ["--depth", "1500", "--cases", "2", "--tokens", "60", "--reply", "700", "--policies", "cut,default"]
    assert ablations.main([str(smol), *options, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    values = {
        (result["task"], result["measure"], policy): estimate["value"]
        for result in report["results"]
        for policy, estimate in result["policies"].items()
    }
    assert {task for task, _, _ in values} == set(eval_command.TASKS)
    for task in set(eval_command.TASKS) - {"long-reply", "sources"}:  # those two have measures of their own
        assert values[task, "on fast steps", "cut"] >= 0.5
        assert values[task, "on fast steps", "default"] == 0  # this depth fits its budget
    assert values["prose", "mean KL", "default"] < 0.01 < values["prose", "mean KL", "cut"]
    assert values["long-reply", "mean KL, quarter 4", "cut"] > 0.001
    given = "mean KL, quarter 4 of given text"
    assert values["long-reply", given, "default"] < min(0.01, values["long-reply", given, "cut"] / 2)
    assert values["long-reply", "on fast steps", "cut"] > 0.9
    assert values["long-reply", "that quarter on fast steps", "cut"] > 0.8
    assert values["quote", "token accuracy", "dense"] > 0.8
    assert "multi-value" in scorecard.render(report)
