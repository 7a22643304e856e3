"""The program as a user or a script runs it, without a terminal."""

import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from model_files import write_model
from tiny_models import CHAT_TEMPLATE
from tiny_projectors import count_encodings, png, seeing_model
from wired_models import write_marker_model, write_script_model

from sfi_gguf import models
from sfi_gguf.chat import model as library
from sfi_gguf.cli import model_options
from sfi_gguf.cli.main import build_parser, main
from sfi_gguf.errors import ModelError

PROGRAM = [sys.executable, "-m", "sfi_gguf"]
GREEDY = ["--temp", "0", "-t", "1"]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SFI_GGUF_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def hello(tmp_path_factory):
    return write_script_model(tmp_path_factory.mktemp("modèles") / "a b.gguf", ["**Hel", "lo**"], CHAT_TEMPLATE)


@pytest.fixture
def chat(capfd, monkeypatch):
    def run(*argv, typed="", status=0):
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        returned = main(["chat", *GREEDY, *map(str, argv)])
        output = capfd.readouterr()
        assert returned == status, output.err
        return output

    return run


def last_chat():
    from sfi_gguf.cli.repl import recent

    return [message["content"] for message in json.loads(recent.chats()[0].read_bytes())["messages"]]


def n_read(err):
    return [int(n.replace(",", "")) for n in re.findall(r"read ([\d,]+) in", err)]


def failure(capfd, *argv, status=1):
    assert main([str(arg) for arg in argv]) == status
    out, err = capfd.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    return err


def test_help_imports_nothing_heavy():
    heavy = "{'numpy', 'rich', 'prompt_toolkit', 'huggingface_hub'} & set(sys.modules)"
    code = f"import sys; from sfi_gguf.cli.main import main; main(['--help']); sys.exit(len({heavy}))"
    assert "chat" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize(
    "options", [["-c", "-5"], ["-n", "x"], ["--temp", "nan"], ["-t", "9999"], ["--attention", "x"], ["-p", " "], ["-z"]]
)
def test_bad_options(capfd, options):
    assert options[0] in failure(capfd, "chat", "m.gguf", *options, status=2)


@pytest.mark.parametrize("flag", ["-mli", "-fit", "-hff", "-tb", "-no-cnv", "-b", "--mlock"])
def test_a_flag_that_we_lack_is_not_taken_for_another(capfd, flag):
    line = failure(capfd, "chat", "m.gguf", flag, "8", status=2)
    assert re.search(rf"unrecognized arguments: {flag}\b.*`sfi-gguf chat --help`", line)


def test_what_only_looks_like_one():
    args = build_parser().parse_args(["chat", "-t4", "--verbose", "m.gguf", "--", "-mli"])
    assert (args.threads, args.words) == (4, ["-mli"])


def test_a_file_name_cannot_drive_the_terminal(capfd):
    assert "a[2J b.gguf does not exist" in failure(capfd, "pull", "a\x1b[2J\x9b\nb.gguf")


@pytest.mark.parametrize(
    ("error", "status", "line"),
    [
        (MemoryError(), 1, "out of memory"),
        (PermissionError(13, "Permission denied", "x"), 1, "x: Permission denied"),
        (KeyboardInterrupt(), 130, ""),
    ],
)
def test_failures_are_one_line(capfd, monkeypatch, error, status, line):
    def fail(*_):
        raise error

    monkeypatch.setattr(models, "resolve", fail)
    assert line in failure(capfd, "pull", "u/r", status=status)


@pytest.mark.parametrize(
    ("on_disk", "terminal", "typed", "taken"),
    [(False, False, "y\n", False), (False, True, "\n", False), (False, True, "y\n", True), (True, False, "", True)],
)
def test_default_model(capsys, monkeypatch, on_disk, terminal, typed, taken):
    def resolve(name, _):
        raise ModelError(f"resolving {name}")

    monkeypatch.setattr(models, "find_local", lambda _: on_disk)
    monkeypatch.setattr(library, "resolve", resolve)
    monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
    for stream in (sys.stdin, sys.stderr):
        monkeypatch.setattr(stream, "isatty", lambda: terminal)
    assert main(["chat", "--no-cache"]) == 1
    err = capsys.readouterr().err
    assert (f"resolving {model_options.DEFAULT_MODEL}" in err, "2.5 GB" in err) == (taken, not on_disk)


def test_pull_prints_the_path(capfd, hello):
    assert main(["pull", str(hello)]) == 0
    assert capfd.readouterr() == (f"{hello}{os.linesep}", "")


def test_llama_cpps_flags_reach_the_library(monkeypatch, cache):
    monkeypatch.setattr(library, "Model", lambda name, **options: {"name": name, **options})
    line = (
        "chat -hf u/r:Q8_0 -c 65536 -t 3 -ngl all -ctk q8_0 -ctv q4_0 --rope-scaling yarn --rope-scale 2 --jinja "
        "-fa on --yarn-orig-ctx 32768 -n 9 -s 7 --temp 0.5 --top-k 3 --top-p 0.9 --min-p 0.1 --reasoning off "
        "--reasoning-budget 0 --cache-size 2"
    )
    args = build_parser().parse_args(line.split())
    expected = {"name": "hf.co/u/r:Q8_0", "n_ctx": 65536, "n_threads": 3, "n_gpu_layers": -1, "type_k": "q8_0"}
    expected |= {"type_v": "q4_0", "rope_scaling": "yarn", "rope_scale": 2, "yarn_orig_ctx": 32768}
    expected |= {"cache_dir": cache / "prompts", "cache_bytes": 2 * 10**9}
    assert expected.items() <= model_options.open_model(args).items()
    sampling = {"seed": 7, "temperature": 0.5, "top_k": 3, "top_p": 0.9, "min_p": 0.1}
    assert model_options.reply_options(args) == {**sampling, "max_tokens": 9, "reasoning": False, "reasoning_budget": 0}

    args = build_parser().parse_args(
        ["chat", "-c", "0", "-n", "-1", "-s", "-1", "-t", "-1", "--reasoning-budget", "-1"]
    )
    assert (args.ctx_size, args.threads, model_options.reply_options(args)) == (None, None, {})


@pytest.mark.parametrize(
    "form", ["MODEL Why so? -f a", "MODEL -f a Why so?", "-f a -m MODEL Why so?", "MODEL -f a -- Why so?"]
)
def test_the_question_may_stand_anywhere(chat, hello, form):
    Path("a").write_text("Text.", encoding="utf-16")
    out, err = chat(*(hello if word == "MODEL" else word for word in form.split()))
    assert (out, last_chat()) == ("**Hello**\n", ["Text.\n\n--- End of a ---\n\nWhy so?", "**Hello**"])
    assert all(line.startswith("[") for line in err.splitlines())


@pytest.mark.parametrize(("attention", "shown"), [("sfi", "SFI \\d+% of KV"), ("dense", "dense"), ("stock", "SFI off")])
def test_attention(chat, tiny, attention, shown):
    from chat_tools import words

    err = chat(tiny(), "-p", words(2200), "-c", "4096", "-n", "6", "-s", "1", "--attention", attention).err
    assert re.search(rf"wrote 6 at [\d.]+ tokens/s \| context 2,2\d\d/4,096 \| {shown}]$", err)


@pytest.mark.slow
def test_fast_attention_reads_fewer_rows_of_a_long_context(chat, tiny):
    from chat_tools import words

    def share(attention):
        options = ("-p", words(16000), "-n", "40", "-s", "1", "--attention", attention)
        return int(re.search(r"SFI (\d+)% of KV", chat(tiny(n_ctx_train=20480), *options).err)[1])

    assert share("fast") <= share("sfi") - 2


def test_a_file_alone_is_the_prompt(chat, hello):
    Path("a").write_text("Text.")
    chat(hello, "-f", "a", "-sys", "Be brief.")
    assert last_chat() == ["Be brief.", "Text.", "**Hello**"]


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        (["-f", "none"], "cannot read none"),
        (["-f", "a", "-p", "Why?", "a"], "a file goes after -f"),
        (["-f", "a", "--encoding", "klingon"], "not an encoding"),
        (["--schema", "{oops"], "--schema is not valid JSON"),
        (["--schema", "none.json"], "cannot read none.json"),
        (["-f", "a", "-p", "Why?", "-c", "256"], r"tokens, and the context holds 256; .*-c \d"),
        (["--continue"], "no chat to continue"),
        (["--load", "a"], "not a saved conversation"),
    ],
)
def test_refusals(capfd, hello, argv, cause):
    Path("a").write_text("word " * 100)
    assert re.search(cause, failure(capfd, "chat", hello, *argv, "--no-cache", *GREEDY))


def test_a_file_without_its_flag_is_not_sent_as_the_question(chat, hello):
    for name in ("report.txt", "test"):
        Path(name).write_text("Text.")
    assert "put it after -f" in chat(hello, "report.txt", "Why?", status=1).err
    chat(hello, "test", "this")
    assert last_chat()[0] == "test this"


def test_a_model_that_llama_cpp_rejects(capfd, tmp_path):
    blob = write_model(tmp_path / "blobs" / f"sha256-{'0' * 64}", arch="unheard-of")
    assert "only Ollama reads" in failure(capfd, "chat", blob, "--no-cache")
    assert "cannot load" in failure(capfd, "chat", write_model(tmp_path / "m.gguf", arch="unheard-of"), "--no-cache")


@pytest.mark.parametrize("ending", ["/exit\nmore\n", "/bye\nmore\n", ""])
def test_piped_messages(chat, hello, ending):
    chat(hello, typed=f'\ufeffOne\r\n\n"""\n  a\n\n/clear"""\n"""/exit"""\n/etc/hosts is what?\n{ending}')
    assert last_chat()[::2] == ["One", "  a\n\n/clear", "/exit", "/etc/hosts is what?"]


@pytest.mark.parametrize(("options", "typed"), [(["One"], ""), ([], "One\nTwo\n"), (["-f", "a"], "")])
def test_ctrl_c_ends_a_run_that_has_no_terminal(chat, tmp_path, monkeypatch, options, typed):
    def interrupt(*_):
        raise KeyboardInterrupt

    Path("a").write_text("One")
    monkeypatch.setattr("sfi_gguf.cli.repl.screen.PlainText.write", interrupt)
    chat(write_marker_model(tmp_path / "endless.gguf"), *options, typed=typed, status=130)
    assert last_chat()[::2] == ["One"]


def test_a_document_piped_without_a_question_gets_one_hint(chat, hello):
    assert [chat(hello, typed=typed).err.count("give a QUESTION") for typed in ("A\n", "A\nB\nC\n")] == [0, 1]


def test_commands_that_change_the_messages(chat, hello):
    for name in ("my notes.txt", "a.md", "b.md"):
        Path(name).write_text(name.upper())
    chat(hello, typed="/system Hi\nOld\n/clear\n/read my notes.txt\nOne\n/regen\nTwo\n/undo\n/save it\n")
    assert last_chat() == ["Hi", "MY NOTES.TXT\n\n--- End of my notes.txt ---\n\nOne", "**Hello**"]
    err = chat(hello, "--no-cache", typed="/load it\n/read *.md\nTwo\n").err
    assert re.findall(r"[A-Z ]+\.[A-Z]+", "\n".join(last_chat())) == ["MY NOTES.TXT", "A.MD", "B.MD"]
    assert "> One" in err


@pytest.mark.parametrize(
    ("typed", "system"),
    [
        ('/set system """\nBe brief.\nBe kind.\n"""', ["Be brief.\nBe kind."]),
        ('/system Say "hi"', ['Say "hi"']),
        ('/system "Be brief."', ["Be brief."]),
        ('/system Hi\n/system ""', []),
    ],
)
def test_quotes_in_a_system_message(chat, hello, typed, system):
    chat(hello, typed=f"{typed}\nOne\n")
    assert last_chat() == [*system, "One", "**Hello**"]


def test_a_system_message_is_kept_with_no_turn_after_it(chat, hello):
    chat(hello, typed="One")
    chat("--continue", typed="/system Hi")
    assert last_chat() == ["Hi", "One", "**Hello**"]


def test_settings_reach_each_reply(chat, hello, monkeypatch):
    from sfi_gguf.chat.prompt.template import Template

    seen, render = [], Template.render
    monkeypatch.setattr(Template, "render", lambda *args: seen.append(args[2]) or render(*args))
    typed = "/think\n/set parameter top_k 3\nA\n/attention\n/regen\n/think on\n/set top-k default\n/regen\n"
    assert "the same text as with SFI" in chat(hello, typed=typed).err
    seen = [o for o in seen if "seed" in o]  # the others only tell how much a change would have read
    assert [(o["reasoning"], o.get("top_k"), o["dense"]) for o in seen] == [
        (False, 3, False),
        (False, 3, True),
        (True, None, True),
    ]
    assert seen[0]["seed"] == seen[1]["seed"] != seen[2]["seed"]


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("/regne", "did you mean /regen"),
        ("/regen", "no reply"),
        ("/undo", "no turn"),
        ("/read", "write /read FILE"),
        ("/read *.pdf", "has no files"),
        ("/sources", "no sources"),
        ("/copy", "no reply"),
        ("/continue", "no reply"),
        ("/chats 7", "no chat 7"),
        ("/chats", "no chat is kept"),
        ("/model none.gguf", "does not exist"),
        (f"/save {'a' * 300}", "too long"),
        ("/read a\0b", "NUL character"),
        ("/clear all", "by itself"),
        ("/think maybe", "on and off"),
        ("/set temp hot", "temperature must be a number"),
        ("/set num_ctx 9", "one of temperature"),
        ("/save notes.txt", "is not a saved chat"),
        ("/load notes.txt", "not a saved conversation"),
    ],
)
def test_bad_commands(chat, hello, typed, cause):
    Path("notes.txt").write_text("mine")
    assert cause in chat(hello, typed=typed, status=1).err
    assert Path("notes.txt").read_text() == "mine"


def test_continue_brings_back_the_model_its_flags_and_its_kv(chat, hello, data_folder):
    chat(hello, "-ctk", "q8_0", "-c", "900", typed="word " * 100)
    for _ in range(2):
        chat("--continue")  # with no turn, nothing is lost
        err = chat("--continue", "-p", "Two").err
        assert n_read(err)[0] < 50
        assert "/900" in err
    chat("--continue", "And three?")
    assert last_chat()[2::2] == ["Two", "Two", "And three?"]
    assert len(list(data_folder.rglob("*.kv"))) == 1
    if os.name != "nt":
        assert [path for path in data_folder.glob("*/**/*") if path.stat().st_mode & 0o077] == []


def test_the_flags_come_back_if_the_same_model_is_named_again(chat, hello):
    Path("other.gguf").write_bytes(hello.read_bytes())
    chat(hello, "-c", "900", typed="One")
    assert "/900" in chat(hello.parent / ".." / hello.parent.name / hello.name, "--continue", typed="Two").err
    assert "/900" not in chat("other.gguf", "--continue", typed="Three").err


@pytest.mark.parametrize("question", ["Why?", "为什么", "One\nTwo"])
def test_a_question_without_spaces_is_not_taken_for_a_model(chat, hello, question):
    chat(hello, typed="One")
    chat("--continue", question)
    assert last_chat()[2] == question


def test_the_prompt_cache_is_announced_once_listed_and_cleared(chat, capfd, hello, cache, data_folder):
    Path("a").write_text("word " * 300)
    first, second = (chat(hello, "-f", "a", question).err for question in ("Why?", "How?"))
    assert (str(cache / "prompts") in first, str(cache) in second) == (True, False)
    assert n_read(second)[0] < 50 < 1500 < n_read(first)[0]
    assert n_read(chat(hello, "-f", "a", "How?", "--no-cache").err) == n_read(first)
    assert main(["cache"]) == 0
    assert re.search(rf"\d,\d\d\d +\d+ MB  {re.escape(str(hello))}\n(.*\n)+.*-once  How\?", capfd.readouterr().out)
    assert main(["cache", "clear"]) == 0
    assert (list((cache / "prompts").iterdir()), len(last_chat())) == ([], 2)
    assert main(["cache", "clear", "--chats"]) == 0
    assert {path.name for path in [*cache.rglob("*"), *data_folder.rglob("*")] if path.is_file()} <= {"chats-v1.lock"}


def test_nothing_is_kept_if_the_user_says_so(chat, hello, cache, data_folder):
    chat(hello, "--no-history", typed="word " * 300)
    assert (cache.exists(), data_folder.exists()) == (False, False)


def test_folders_that_cannot_be_made_do_not_end_the_chat(chat, hello, cache, data_folder):
    data_folder.write_text("")
    cache.write_text("")
    out, err = chat(hello, typed="One\nTwo\n")
    assert (out, err.count("--continue will not find")) == ("**Hello**\n" * 2, 1)


def test_reasoning_stays_out_of_a_pipe(chat, upstream, tmp_path):
    template = (upstream / "vendor/llama.cpp/models/templates/Qwen-Qwen3-0.6B.jinja").read_text(encoding="utf-8")
    model = write_script_model(tmp_path / "m.gguf", ["<think>", "Hmm", "</think>", "Yes"], template)
    out, err = chat(model, "Well?")
    assert (out, "Hmm" in err) == ("Yes\n", True)


@pytest.mark.parametrize("errors", ["strict", "surrogateescape"])
def test_a_reply_cannot_drive_the_terminal_or_break_a_legacy_stdout(monkeypatch, tmp_path, errors):
    model = write_script_model(tmp_path / "m.gguf", ["a\x1b", "]0;\u00a7\x07\r\x9b", "é🦙"], CHAT_TEMPLATE)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252", errors, newline="\n"))
    assert main(["chat", str(model), "-p", "Caf\udcc3\udca9", *GREEDY]) == 0  # as an ASCII locale gives it
    assert last_chat()[0] == "Café"
    assert sys.stdout.buffer.getvalue() == b"a]0;\xa7\xe9?\n"


def test_nor_can_a_saved_chat(chat, capfd, hello):
    chat(hello, typed="a\x1b[2J\x9bb\n/save it\n")
    err = chat(hello, typed="/load it\n").err
    main(["cache"])
    assert "> a[2Jb" in err
    assert "  a[2Jb" in capfd.readouterr().out


def test_info(capfd, tiny):
    assert main(["info"]) == 0
    assert re.search(r"CPU +(avx512|avx2|neon|plain) kernel", capfd.readouterr().out)
    assert main(["info", str(tiny())]) == 0
    assert re.search(r"SFI +applies(.*\n)+ *TOKENS +f16 KV.*\n *2,048 +\d+ MB", capfd.readouterr().out)
    assert "sfi-gguf pull nobody/nothing" in failure(capfd, "info", "nobody/nothing")


def start(model, *options):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([*PROGRAM, "chat", str(model), "--no-cache", *GREEDY, *options], bufsize=0, **pipes)


@pytest.mark.parametrize("options", [["Why?"], ["-f", "-", "-p", "Why?"]])
@pytest.mark.slow
def test_a_piped_document(hello, options):
    with start(hello, *options) as process:
        assert process.communicate("Café\r\n".encode("utf-16"), timeout=120)[0].strip() == b"**Hello**"
    assert last_chat()[0] == "Café\n\nWhy?"


def test_a_pipe_that_stays_silent_is_not_waited_for(hello, capfd, monkeypatch):
    monkeypatch.setattr("sfi_gguf.cli.stdin._PATIENCE", 0.01)
    reader, writer = os.pipe()
    with os.fdopen(reader) as source, os.fdopen(writer, "w"):
        monkeypatch.setattr(sys, "stdin", source)
        assert main(["chat", str(hello), "-p", "Why?", *GREEDY]) == 0
    assert "-f - waits for it" in capfd.readouterr().err


@pytest.mark.parametrize("name", ["stdin", "stdout", "stderr"])
def test_a_stream_that_is_closed_from_the_start(hello, monkeypatch, name):
    Path("a").write_text("Text.")
    monkeypatch.setattr(sys, "stdin", io.StringIO())
    monkeypatch.setattr(sys, name, None)
    assert main(["chat", str(hello), "-f", "a", *GREEDY]) == 0
    getattr(sys, name).close()
    assert last_chat() == ["Text.", "**Hello**"]


@pytest.mark.slow
def test_a_server_outlives_the_reader_of_its_log(hello):
    from server_tools import Client

    command = [*PROGRAM, "serve", str(hello), "--port", "0", "--no-cache", "--api-key", "k", *GREEDY]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        try:
            port = next(found[1] for line in process.stderr if (found := re.search(rb":(\d+)/v1", line)))
            process.stderr.close()
            assert Client(int(port)).chat("Hi").refusal == (401, "invalid_api_key")
        finally:
            process.kill()


@pytest.mark.slow
def test_a_closed_pipe_is_silent(tmp_path):
    with start(write_marker_model(tmp_path / "endless.gguf"), "Go on.") as process:
        process.stdin.close()
        process.stdout.read(1)
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 141


def test_pictures_go_in_by_each_way_and_are_encoded_once(chat, hello, tmp_path, monkeypatch):
    model, encoded = seeing_model(tmp_path / "m", "qwen2vl"), count_encodings(monkeypatch)
    for seed, name in enumerate("abc"):
        Path(f"{name}.png").write_bytes(png(seed))
    typed = "One\n/regen\n@b.png Two\n/read c.png\nThree\n/files\n"
    said = chat(model, "-n", 4, "-f", "a.png", typed=typed).err
    assert (encoded, said.count("with 1 picture]")) == ([192] * 3, 3)
    assert "goes with your next message (1 picture)" in said and re.search(r"2\d\d tokens  b\.png", said)
    assert "picture" not in chat("--continue", "-n", 4, "-p", "Four").err and len(encoded) == 3
    Path("c.png").write_bytes(png(9))
    assert "took the new text of" in chat("--continue", "-n", 4, typed="/reload\n/regen\n").err and len(encoded) == 4
    assert "a.png is a picture, and a b.gguf cannot see" in chat(hello, "-f", "a.png", "Why?", status=1).err
