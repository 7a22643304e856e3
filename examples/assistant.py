"""A small desktop assistant: it streams its answers, stops when told to, reads files ahead and shows its sources.

python examples/assistant.py [MODEL] [--history chat.json]
"""

from __future__ import annotations

import argparse
import queue
import tkinter as tk
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tkinter import filedialog, scrolledtext, ttk

from sfi_gguf import Conversation, Document, Model, Reasoning, Reply, Result, SfiError, Text, read_files


class Assistant(tk.Tk):
    """Widgets belong to Tk's thread and the conversation to the worker, which reaches them through `post`."""

    def __init__(self, model: str, history: Path | None = None, threads: int | None = None) -> None:
        super().__init__()
        self.history = history
        self.chat: Conversation | None = None
        self.reply: Reply | None = None
        self.reading: Reply | None = None  # of the next message's documents
        self.documents: list[Document] = []
        self.stopping = self.closing = False
        self.worker = ThreadPoolExecutor(1)
        self.updates: queue.SimpleQueue[tuple[Callable[..., object], tuple[object, ...]]] = queue.SimpleQueue()
        self.lay_out()
        self.start("Loading the model…", self.load, model, threads)
        self.apply_updates()

    def lay_out(self) -> None:
        self.title("Assistant")
        self.protocol("WM_DELETE_WINDOW", self.close)
        self.status = tk.StringVar(self)
        ttk.Label(self, textvariable=self.status, padding=(8, 0, 8, 6), wraplength=640).pack(side="bottom", fill="x")

        bar = ttk.Frame(self, padding=6)
        bar.pack(side="bottom", fill="x")
        self.attach_button = ttk.Button(bar, text="Attach…", command=self.attach)
        self.question = ttk.Entry(bar)
        self.send_button = ttk.Button(bar, text="Send", command=self.submit)
        self.stop_button = ttk.Button(bar, text="Stop", command=self.stop)
        for widget in (self.attach_button, self.question, self.send_button, self.stop_button):
            widget.pack(side="left", padx=2, fill="x", expand=widget is self.question)
        self.question.bind("<Return>", lambda _: self.send_button.invoke())
        self.question.focus_set()

        self.transcript = scrolledtext.ScrolledText(self, wrap="word", font="TkTextFont", padx=8, state="disabled")
        self.transcript.pack(fill="both", expand=True)
        self.transcript.tag_configure("user", foreground="#2563eb", spacing1=10, spacing3=6)
        self.transcript.tag_configure("reasoning", foreground="gray50")
        self.transcript.tag_configure("source", foreground="gray50", lmargin1=16, lmargin2=16, spacing1=4)

    # On Tk's thread

    def attach(self) -> None:
        if files := filedialog.askopenfilenames(parent=self):
            self.start("Opening…", self.read_ahead, files)

    def submit(self) -> None:
        if text := self.question.get().strip():
            documents, self.documents = self.documents, []
            self.question.delete(0, "end")
            self.show_message(documents, text, "user")
            self.start("Reading…", self.answer, text, documents)

    def stop(self) -> None:
        self.stopping = True
        for reply in filter(None, (self.reply, self.reading)):
            reply.cancel()

    def close(self) -> None:
        self.closing = True
        self.stop()
        self.after_cancel(self.timer)
        self.destroy()
        self.worker.submit(self.unload).result()

    def show_message(self, documents: list[Document], words: str, role: str) -> None:
        self.show("".join(f"[{Path(each.name).name}] " for each in documents) + words + "\n", role)

    def show(self, text: str, tag: str = "assistant") -> None:
        following = self.transcript.yview()[1] == 1  # someone who scrolled up is reading
        self.transcript.configure(state="normal")
        self.transcript.insert("end", text, tag)
        self.transcript.configure(state="disabled")
        if following:
            self.transcript.see("end")

    def start(self, status: str, job: Callable[..., str], *arguments: object) -> None:
        """Runs `job` on the worker. What it returns, or its error, is the next status."""

        def finish() -> None:
            self.set_busy(False)
            try:
                self.status.set(future.result())
            except SfiError as error:
                self.status.set(str(error))

        self.stopping = False
        self.set_busy(True)
        self.status.set(status)
        future = self.worker.submit(job, *arguments)
        future.add_done_callback(lambda _: self.post(finish))

    def set_busy(self, busy: bool) -> None:
        for button in (self.attach_button, self.send_button):
            button.state(["!disabled" if self.chat and not busy else "disabled"])
        self.stop_button.state(["!disabled" if self.chat and busy else "disabled"])

    def apply_updates(self) -> None:
        self.timer = self.after(30, self.apply_updates)
        while not self.updates.empty():
            function, arguments = self.updates.get()
            function(*arguments)

    # On the worker

    def post(self, function: Callable[..., object], *arguments: object) -> None:
        self.updates.put((function, arguments))

    def progress(self, verb: str) -> Callable[[int, int], None]:
        def report(done: int, total: int) -> None:
            if self.closing:
                raise SfiError("closed")  # ends a download
            self.post(self.status.set, f"{verb}… {done / max(total, 1):.0%}" if done < total else "")

        return report

    def load(self, name: str, threads: int | None) -> str:
        model = Model(name, n_threads=threads, on_download=self.progress("Downloading"))
        if self.history and self.history.exists():
            self.chat = Conversation.load(self.history, model)
        else:
            self.chat = Conversation(model)
        for message in self.chat.messages:
            self.post(self.show_message, *self.chat.split(message), message["role"])
        return f"{model.path.name} is ready"

    def read_ahead(self, files: tuple[str, ...]) -> str:
        """The model reads while the user types."""
        assert self.chat
        self.documents = read_files([*self.documents, *files])
        if self.reading:
            self.reading.cancel()
        self.reading = self.chat.read_ahead(self.documents)
        n_tokens = self.chat.count_tokens(files=self.documents)
        return f"{', '.join(Path(each.name).name for each in self.documents)}: {n_tokens:,} tokens"

    def answer(self, text: str, documents: list[Document]) -> str:
        assert self.chat
        if self.reading:
            self.reading.cancel()  # the reply goes on from there, and shows its progress
        try:
            self.reply = self.chat.stream(text, files=documents, on_progress=self.progress("Reading"))
            if self.stopping:  # Stop came before the reply had started
                self.reply.cancel()
            for event in self.reply:
                match event:
                    case Text(piece):
                        self.post(self.show, piece)
                    case Reasoning(piece):
                        self.post(self.show, piece, "reasoning")
        except SfiError:
            self.post(self.question.insert, 0, text)  # the turn was taken back
            raise
        self.post(self.show, "\n")
        for source in self.reply.result().sources:
            self.post(self.show, f"Looked at {source}: {' '.join(source.text.split())}\n", "source")
        if self.history:
            self.chat.save(self.history, kv=False)
        return summary(self.reply.result())

    def unload(self) -> None:
        if self.chat:
            with self.chat.model:
                if self.history:
                    self.chat.save(self.history)  # with its KV, so that nothing is read again next time


def summary(result: Result) -> str:
    ending = {"cancelled": "Stopped. ", "context": "The context is full. "}.get(result.finish_reason, "")
    return f"{ending}{result.reply_speed:.1f} tokens/s, {result.prompt_tokens + result.reply_tokens:,} tokens in all"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="A small desktop assistant.")
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="a name or a GGUF file")
    parser.add_argument("--history", type=Path, help="keep the conversation in this file")
    parser.add_argument("-t", "--threads", type=int)
    Assistant(**vars(parser.parse_args())).mainloop()
