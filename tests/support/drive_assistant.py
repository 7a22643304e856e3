"""Uses the example's window as a person would. A process of its own, since Tk does not outlive its display."""

import sys
import time
from pathlib import Path
from tkinter import filedialog

from assistant import Assistant

model, history = sys.argv[1], Path("chat.json")
windows = []  # Tcl aborts if a worker thread happens to collect a closed one


def open_window(*arguments, **options):
    windows.append(Assistant(*arguments, **options))
    windows[-1].update()  # as mainloop would, or Tk runs this one's first events after it has closed
    return windows[-1]


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline, app.status.get()
        app.update()
        time.sleep(0.01)


def is_ready():
    return app.send_button.instate(["!disabled"])


def transcript():
    return app.transcript.get("1.0", "end")


def attach(*files):
    filedialog.askopenfilenames = lambda **_: files
    app.attach_button.invoke()
    wait_until(is_ready)


def ask(text):
    app.question.delete(0, "end")
    app.question.insert(0, text)
    app.send_button.invoke()


app = open_window("missing.gguf")
wait_until(lambda: "missing.gguf" in app.status.get())
assert not is_ready()
app.close()

app = open_window(model, history, threads=1)
wait_until(is_ready)
app.chat.options["temperature"] = 0

attach("missing.txt")
assert "missing.txt" in app.status.get()

Path("my nötes.txt").write_text("The key is under the purple flowerpot.", encoding="utf-8")
attach("my nötes.txt")
wait_until(lambda: app.reading.done)
ask("Where is the key?")
wait_until(is_ready)
assert "flowerpot" in app.reply.result().text, transcript()
assert app.reply.result().cached_tokens > app.reply.result().prompt_tokens - 15
assert "Looked at my nötes.txt:1: The key is under" in transcript(), transcript()
assert "tokens/s" in app.status.get()

ask("Write a long story about it.")
for _ in range(3):
    wait_until(lambda before=transcript(): transcript() != before)  # noqa: B008
assert not is_ready()
app.stop_button.invoke()
wait_until(is_ready)
assert app.status.get().startswith("Stopped"), app.status.get()
story = app.chat.messages[-1]["content"].strip()
assert story and story in transcript()

ask("Write another.")
app.close()  # in the middle of a reply

app = open_window(model, history, threads=1)
wait_until(is_ready)
assert story in transcript()
assert "[my nötes.txt] Where is the key?" in transcript()
app.close()
print("done")
