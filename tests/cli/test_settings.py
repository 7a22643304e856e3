"""The settings file, what a chat brings back, completion, and an answer as JSON."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import tiny_models
from test_cli import PROGRAM, cache, chat, failure, hello, last_chat  # noqa: F401
from wired_models import MARKERS, write_marker_model

from sfi_gguf.cli import settings
from sfi_gguf.cli.main import build_parser, main

# ruff: noqa: F811  the fixtures are imported

A, B = MARKERS[:2]


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.setenv(settings.VARIABLE, str(path := tmp_path / "config" / "settings.toml"))
    path.parent.mkdir()
    return lambda text, encoding="utf-8": path.write_bytes(text.encode(encoding))


@pytest.fixture(scope="module")
def marker(tmp_path_factory):
    return write_marker_model(tmp_path_factory.mktemp("settings") / "marker.gguf")


def parsed(*words):
    args = build_parser().parse_args(words)
    settings.read(args.commands).fill(args)
    return args


def test_flags_beat_a_preset_which_beats_a_commands_table_and_then_the_top(write):
    write("""
        temp = 0.1
        top_k = 1
        top-p = 0.1
        ctx-size = 1000
        reasoning = false
        [chat]
        top-k = 2
        top-p = 0.2
        exclude = ["*.lock"]
        skim = true
        [eval]
        tasks = ["prose", "code"]
        [presets.mine]
        model = "a/b"
        top-p = 0.3
        min-p = 0.3
        system-prompt-file = "x"
    """)
    args = parsed("chat", "mine", "--min-p", "0.4", "-c", "0", "-sys", "Hi")
    assert (args.model, args.temp, args.top_k, args.top_p, args.min_p) == ("a/b", 0.1, 2, 0.3, 0.4)
    assert (args.ctx_size, args.system_prompt, args.system_prompt_file) == (None, "Hi", None)
    assert (args.reasoning, args.exclude, args.overflow) == ("off", ["*.lock"], "skim")
    assert (parsed("serve").top_k, parsed("eval", "mine").tasks) == (1, ("prose", "code"))
    assert parsed("pull", "mine").name == parsed("info", "-m", "mine").model_flag == parsed("eval", "mine").model


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("temprature = 1", "temprature: there is no such setting; did you mean temperature?"),
        ("[caht]\ntemp = 1", "caht: there is no such setting; did you mean chat?"),
        ("[presets.a]\nmodel = 'a'\nsytem = ''", "presets.a.sytem: there is no such setting; did you mean system?"),
        ("[chat]\nport = 1", "chat.port: it is a flag of serve, so put it under [serve]"),
        ("[presets.a]\ntemp = 1", "presets.a: it needs a line such as model"),
        ("presets = 1", "presets: it must be a table"),
        ("temp = 500", "temp: '500' is not a number from 0 to 100"),
        ("temp = [1]", "temp: it must be one number"),
        ("plain = 'yes'", "plain: it must be true or false"),
        ("attention = 'sparse'", "attention: 'sparse' is not one of sfi"),
        ("format_version = 2", "upgrade sfi-gguf"),
        ('\n\nmodel = "C:\\Users\\a.gguf"', "line 3"),
        ("model = qwen", 'put text in "quotes"'),
        ("a = " + "[" * 100_000, "not valid TOML"),
    ],
)
def test_a_fault_names_the_file_the_key_and_the_way_out(write, capfd, text, words):
    write(text)
    line = failure(capfd, "list")
    assert words in line and "settings.toml" in line
    assert main(["cache", "--no-settings"]) == 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_as_any_editor_saves_it(write, encoding):
    write('# Zoë\r\nsystem = """Grüß\r\ndich"""\r\n', encoding)
    assert parsed("chat").system_prompt == "Grüß\ndich"
    write("", encoding)
    assert parsed("chat").system_prompt is None


def test_a_misspelt_preset_gets_the_right_name(write, capfd):
    write("[presets.brief]\nmodel = 'a'")
    assert "did you mean brief?" in failure(capfd, "chat", "breif", "Hi")


def test_the_current_folder_has_no_say(monkeypatch, tmp_path):
    monkeypatch.delenv(settings.VARIABLE)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    Path("settings.toml").write_text("temp = 5")
    assert settings.path_of().parent != tmp_path and parsed("chat").temp is None


def test_paths_start_from_the_settings_folder_or_from_home(write, tmp_path):
    write("system-prompt-file = 'p.txt'\nchat-template-file = '~/t.jinja'\nlora = 'a/b.gguf'\nmodel = 'a/b'")
    args, folder = parsed("chat"), tmp_path / "config"
    assert (args.system_prompt_file, args.lora) == (str(folder / "p.txt"), str(folder / "a/b.gguf"))
    assert (args.chat_template_file, args.default_model) == (str(Path.home() / "t.jinja"), "a/b")


def test_a_default_preset_applies_to_files_too_and_no_switch_undoes_its_privacy(write, chat, hello, cache):
    write(f"model = 'p'\n[presets.p]\nmodel = '{hello}'\nno-history = true\nexclude = '*.md'")
    Path("a.txt").write_text("x" * 2000), Path("a.md").write_text("y")
    err = chat("-f", "a.*", typed=f"/model {hello}\n/files\nWhy?").err
    assert "a.txt" in err and "tokens  a.md" not in err and not list(cache.rglob("*.sfi-kv"))
    assert "keeps no history" in chat(hello, typed="/model p", status=1).err


def test_a_preset_works_as_a_name_and_is_shown(write, chat, capfd, marker, hello):
    write(f"""
        model = "a"
        [serve]
        api-key = "secret"
        [presets.a]
        model = '{marker}'
        system = "{A}"
        predict = 2
        [presets.b]
        model = '{marker}'
        system = "{B}"
        predict = 3
    """)
    assert chat("Is it?").out == A * 2 + "\n"
    assert (
        chat(typed="/set max_tokens 5\n/model b\nHi").out == chat("-n", "5", typed="/model b\nHi").out == B * 5 + "\n"
    )
    assert chat(typed="/model b\nHi").out == B * 3 + "\n"
    assert chat("--continue", "And now?").out == B * 3 + "\n"
    assert chat("b", typed=f"/model {hello}\nHi").out == "**Hello**\n" and last_chat()[0] == "Hi"
    assert (main(["info"]), main(["list"])) == (0, 0)
    out = capfd.readouterr().out
    assert "settings.toml" in out and "presets.b.predict = 3" in out and "a preset of" in out and "secret" not in out


def test_continue_brings_back_set_and_think_unless_a_flag_says_otherwise(write, chat, marker):
    write("predict = 1\nsystem = 'Be brief.'")
    assert chat(marker, typed=f"/system {A}\nHi\n/set max_tokens 4\n/think off").out == A + "\n"
    reopened = chat("--continue", typed="Hi\n/think")
    assert (reopened.out, "reasoning is on" in reopened.err) == (A * 4 + "\n", True)
    assert chat("--continue", "-n", "2", "Hi there").out == A * 2 + "\n"
    assert chat(marker, typed=A).out == A + "\n"


def test_an_adapter_comes_back_with_its_chat(chat, tiny, tmp_path):
    tiny_models.write_lora(tmp_path / "a.gguf")
    plain = chat(tiny(), "-n", "8", typed="Hello").out
    adapted = chat(tiny(), "-n", "8", "--lora", "a.gguf", "--lora-scale", "2", typed="Hello").out
    os.chdir(tmp_path.parent)
    assert plain != adapted == chat("--continue", "-n", "8", typed="/regen").out


def test_one_answer_as_json(chat, hello, tiny):
    Path("a.txt").write_text("The text.")
    out, err = chat(hello, "-f", "a.txt", "--json", "Why so?")
    found = json.loads(out)
    assert (found["format_version"], found["text"], found["reasoning"]) == (1, "**Hello**", "")
    assert (found["finish_reason"], found["reply_tokens"], found["coverage"]) == ("stop", 2, None)
    assert json.loads(chat(tiny(), "-f", "a.txt", "-n", "8", "--json", "Why so?").out)["sources"][0]["file"] == "a.txt"
    assert "wrote" not in err and "one answer" in chat(hello, "--json", status=1).err


def test_list_shows_the_quantization_and_the_trained_context(capfd, cache, tiny):
    (cache / "converted-v1/me").mkdir(parents=True)
    (cache / "converted-v1/me/a-Q8_0.gguf").write_bytes(tiny().read_bytes())
    (cache / "converted-v1/me/b-Q8_0.gguf").write_bytes(b"GGUF")
    assert main(["list"]) == 0
    rows = {line.split()[0]: line.split()[3:5] for line in capfd.readouterr().out.splitlines()}
    assert (rows["me/a"], rows["me/b"]) == (["F32", "4,096"], ["?", "?"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("ch", "chat check"),
        ("chat --sk", "--skim --skim-tokens"),
        ("chat -t 2 zz", "zz/a zz1"),
        ("chat -ctk q", "q8_0 q4_0"),
    ],
)
def test_tab_completes(write, cache, tiny, line, expected):
    write("[presets.zz1]\nmodel = 'a/b'")
    (cache / "converted-v1/zz").mkdir(parents=True)
    (cache / "converted-v1/zz/a-Q8_0.gguf").write_bytes(tiny().read_bytes())
    asked = {"_ARGCOMPLETE": "1", "_ARGCOMPLETE_IFS": " ", "_ARGCOMPLETE_STDOUT_FILENAME": "out"}
    asked |= {"COMP_LINE": f"sfi-gguf {line}", "COMP_POINT": str(len(line) + 9)}
    subprocess.run(PROGRAM, env=os.environ | asked, check=True)
    assert Path("out").read_text() == expected
