"""The chat in a real pseudo-terminal."""

import json
import os
import re
import signal
import sys
import time

import pytest

if os.name == "nt":
    pytest.skip("needs a POSIX pseudo-terminal", allow_module_level=True)

import pexpect
import pyte
from test_screen import rows_of
from tiny_models import CHAT_TEMPLATE
from wired_models import write_script_model

PROGRAM = [sys.executable, "-m", "sfi_gguf", "chat", "-t", "1", "-ngl", "0", "--temp", "0"]
NOTES = "The cat is called Marzipan. The dog is called Rufus.\n" + "It rained all day, and nothing happened. " * 12
UP, ALT_ENTER, CTRL_C, CTRL_D = "\x1b[A", "\x1b\r", "\x03", "\x04"


class Terminal:
    def __init__(self, folder, command):
        self.screen = pyte.HistoryScreen(100, 24, history=1000)
        self._stream = pyte.Stream(self.screen)
        self._seen = 0
        environment = {**os.environ, "TERM": "xterm-256color", "SFI_GGUF_CACHE": str(folder / "cache")}
        environment["SFI_GGUF_DATA"] = str(folder / "data")
        for name in ("COLUMNS", "LINES", "NO_COLOR"):
            environment.pop(name, None)
        command = [str(word) for word in command]
        self.child = pexpect.spawn(
            command[0], command[1:], cwd=folder, env=environment, dimensions=(24, 100), encoding="utf-8"
        )
        self.screen.write_process_input = self.child.send  # where the cursor is

    def wait_for(self, pattern):
        """What has appeared since the last prompt, once it matches."""
        deadline = time.monotonic() + 300
        while not re.search(pattern, text := "\n".join(rows_of(self.screen)[self._seen :]).rstrip()):
            assert time.monotonic() < deadline, f"no {pattern!r} in:\n{text}"
            try:
                self._stream.feed(self.child.read_nonblocking(65536, timeout=120))
            except (pexpect.EOF, pexpect.TIMEOUT):
                pytest.fail(f"no {pattern!r} in:\n{text}")
        return text

    def prompt(self):
        text = self.wait_for(r"\n>$")
        self._seen += text.count("\n")
        return text

    def say(self, keys):
        self.child.send(f"{keys}\r")
        return self.prompt()

    def status(self):
        self.child.expect(pexpect.EOF, timeout=120)
        return self.child.wait()


@pytest.fixture
def start(tmp_path):
    terminals = []

    def open_terminal(*options, before=()):
        terminals.append(Terminal(tmp_path, [*before, *PROGRAM, *options]))
        terminals[-1].greeting = terminals[-1].prompt()
        return terminals[-1]

    yield open_terminal
    for terminal in terminals:
        terminal.child.close(force=True)


@pytest.fixture(scope="module")
def hello(tmp_path_factory):
    return write_script_model(tmp_path_factory.mktemp("hello") / "m.gguf", ["**Hel", "lo**"], CHAT_TEMPLATE)


def counts(text):
    """Tokens read, and in the context."""
    return [int(n.replace(",", "")) for n in re.search(r"read ([\d,]+) in .* context ([\d,]+)/", text).groups()]


def questions(folder):
    """Of each saved chat."""
    chats = [json.loads(path.read_bytes())["messages"] for path in folder.glob("data/chats-v1/*/chat.json")]
    return sorted([message["content"] for message in messages[::2]] for messages in chats)


def test_a_file_a_follow_up_ctrl_c_and_the_next_day(smol, start, tmp_path):
    (tmp_path / "my nötes.txt").write_text(NOTES, encoding="utf-16")
    terminal = start(smol, "-f", "my nötes.txt")
    assert "my nötes.txt goes with your next message" in terminal.greeting

    answer = terminal.say("What is the cat called?")
    assert "Marzipan" in answer
    assert counts(answer)[0] > 150
    assert "looked at my nötes.txt:1" in answer
    assert "  The cat is called Marzipan." in terminal.say("/sources")
    answer = terminal.say("What is the dog called?")
    assert "Rufus" in answer
    assert counts(answer)[0] < 25
    assert counts(terminal.say("/regen"))[0] < 5

    terminal.child.send("Write a long story about a dragon.\r")
    terminal.wait_for(r"dragon\.\n\n(\S+ ){3}")
    terminal.child.send(CTRL_C)
    assert "\nstopped\n" in terminal.prompt()
    terminal.child.send(CTRL_D)
    assert terminal.status() == 0

    terminal = start("--continue", "-n", "12")
    assert "> Write a long story about a dragon." in terminal.greeting
    answer = terminal.say("What is the cat called?")
    assert "Marzipan" in answer
    assert counts(answer)[0] < 25 < 200 < counts(answer)[1]
    terminal.child.send("/bye\r")
    assert terminal.status() == 0


def test_ctrl_c_while_reading_keeps_the_file_and_what_was_read(smol, start, tmp_path):
    (tmp_path / "a.txt").write_text(NOTES * 6)
    terminal = start(smol, "-n", "12")
    terminal.say("/read a.txt")
    terminal.child.send("What is the cat called?\r")
    done, total = map(int, re.findall(r"\d+", re.search(r"\d+/\d+", terminal.wait_for(r"reading .* left"))[0]))
    terminal.child.send(CTRL_C)
    stopped = terminal.prompt()
    assert ("what was read is kept" in stopped, "reading" in stopped) == (True, False)

    answer = terminal.say(UP)
    assert "Marzipan" in answer
    assert 0 < counts(answer)[0] <= total - done < total < counts(answer)[1]


@pytest.mark.slow
def test_typing(hello, start, tmp_path):
    (tmp_path / "my notes.txt").write_text("Text.")
    terminal = start(hello)
    assert "\nHello\n" in terminal.say('"""one\r/two"""')
    terminal.say(f"a{ALT_ENTER}大")
    terminal.say("\x1b[200~pasted\rlines\x1b[201~")
    terminal.child.send(f"never mind{CTRL_C}")
    terminal.prompt()
    assert "did you mean /read" in terminal.say("/raed")
    assert "/attention" in terminal.say("/?")
    terminal.say(f"'{tmp_path / 'my notes.txt'}' ")  # dragged in
    terminal.say("Why?")
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs" / "a plan.md").write_text("Plan.")
    for keys, completed in (("Is @do\t", r"@docs/$"), ("\t", r"plan\.md$")):
        terminal.child.send(keys)
        terminal.wait_for(completed)
    terminal.say(" good?")
    (tmp_path / "b.txt").write_text("Bee.")
    assert "/read attaches it" in terminal.say(f"Where is {tmp_path / 'b.txt'}?").replace("\n", "")
    terminal.say(f"'{tmp_path / 'b.txt'}' What's this?")
    dragged = f"Text.\n\n--- End of {tmp_path / 'my notes.txt'} ---\n\nWhy?"
    mentioned = "Plan.\n\n--- End of docs/a plan.md ---\n\nIs docs/a plan.md good?"
    with_words = [f"Where is {tmp_path / 'b.txt'}?", f"Bee.\n\n--- End of {tmp_path / 'b.txt'} ---\n\nWhat's this?"]
    assert questions(tmp_path) == [["one\n/two", "a\n大", "pasted\nlines", dragged, mentioned, *with_words]]
    assert (tmp_path / "data/chats-v1/typed").stat().st_mode & 0o777 == 0o600


@pytest.mark.slow
def test_a_kill_a_closed_window_and_two_chats_at_once(hello, start, tmp_path):
    first = start(hello)
    first.say("word " * 40)
    first.child.kill(signal.SIGHUP)
    assert first.status() == 129

    second, third = start("--continue"), start("--continue")
    assert counts(second.say("B"))[0] < 40
    third.say("C")
    third.child.kill(signal.SIGKILL)
    assert [asked[1:] for asked in questions(tmp_path)] == [["B"], ["C"]]

    fourth = start("--continue")
    assert "> C" in fourth.greeting
    fourth.say(UP)
    assert [asked[1:] for asked in questions(tmp_path)] == [["B"], ["C", "C"]]


@pytest.mark.slow
def test_a_piped_document_and_then_a_chat(hello, start, tmp_path):
    start(hello, "-f", "-", before=["sh", "-c", 'echo Text. | "$@"', "sh"]).say("Why?")
    assert questions(tmp_path) == [["Text.\n\nWhy?"]]
