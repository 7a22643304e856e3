"""Pictures in a conversation: each is read once, none is taken for another, and a model that cannot see says so."""

import json
import logging
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from chat_tools import contexts, n_read, open_model, words
from engine_tools import SCOUTING
from PIL import Image, ImageDraw, ImageFont
from sample_files import make_pdf, picture
from tiny_projectors import KINDS, count_encodings, image_part, png, saved, seeing_model, write_projector

from sfi_gguf import Conversation, InputError, Model, ModelError, StateError, read_files
from sfi_gguf.chat.forecast import Forecast
from sfi_gguf.chat.model import responder_of
from sfi_gguf.chat.sources import SourceFinder
from sfi_gguf.engine import kv_file
from sfi_gguf.policy import Drafter
from sfi_gguf.runtime import host, native, projector

SHORT = {"temperature": 0, "max_tokens": 12, "logprobs": 0}


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    folder, made = tmp_path_factory.mktemp("seeing"), {}
    return lambda family="qwen2vl": made.get(family) or made.setdefault(family, seeing_model(folder / family, family))


@pytest.fixture
def encoded(monkeypatch):
    return count_encodings(monkeypatch)


def first_logprob(result):
    return result.logprobs[0].logprob


@pytest.mark.parametrize("family", KINDS)
def test_a_follow_up_a_new_reply_and_a_saved_chat_encode_nothing(seeing, family, encoded, tmp_path):
    with open_model(seeing(family), sfi=SCOUTING) as model, Conversation(model, **SHORT) as chat:
        first = chat.ask("the cat", files=[png(1), png(2)])
        assert first.sfi.fast_steps > 5 and encoded
        encoded.clear()
        assert chat.regenerate().result().text == first.text
        assert n_read(chat.ask("the dog")) < 100
        chat.save(tmp_path / "chat.json")
        expected = chat.ask("the key")
    with open_model(seeing(family), sfi=SCOUTING) as model:
        assert Conversation.load(tmp_path / "chat.json", model, **SHORT).ask("the key").text == expected.text
    assert not encoded
    (tmp_path / "chat.json.kv").unlink()
    with open_model(seeing(family), sfi=SCOUTING) as model:
        reopened = Conversation.load(tmp_path / "chat.json", model, **SHORT)
        assert [each.name for each in reopened.split(reopened.messages[0])[0]] == ["picture 1", "picture 2"]
        assert reopened.ask("the key").prompt_tokens > 100 and encoded


@pytest.mark.parametrize("family", KINDS)
def test_another_picture_of_the_same_size_is_read_and_only_that(seeing, family, encoded, tmp_path):
    def ask(model, seed):
        return Conversation(model, **SHORT).ask("the cat", files=[png(1), png(seed)])

    with open_model(seeing(family)) as model:
        alone = ask(model, 3)
    n_both = len(encoded)
    with open_model(seeing(family)) as model:
        chat = Conversation(model, **SHORT)
        other = chat.ask("the cat", files=[png(1), png(2)])
        encoded.clear()
        chat.messages.clear()
        again = chat.ask("the cat", files=[png(1), png(3)])
    assert len(encoded) == n_both // 2
    assert first_logprob(again) == pytest.approx(first_logprob(alone), abs=1e-4) != first_logprob(other)


def test_the_prompt_cache_knows_a_picture_and_its_projector(seeing, encoded, tmp_path):
    def count(seed, **options):
        encoded.clear()
        with open_model(seeing(), cache_dir=tmp_path / "cache", **options) as model:
            Conversation(model, **SHORT).ask("the cat", files=[png(seed, (400, 400))])
        return len(encoded)

    assert [count(1), count(1), count(2)] == [1, 0, 1]
    assert count(1, mmproj=write_projector(tmp_path / "other.gguf", "qwen2vl_merger", seed=1)) == 1
    for path in (tmp_path / "cache").glob("*.sfi-kv"):
        assert min(kv_file.peek(path).tokens) < 0 and b'"format_version":3' in path.read_bytes()


@pytest.mark.parametrize("family", ["qwen2vl", "qwen35"])
@pytest.mark.parametrize("stage", ["encoder", "batch"])
def test_a_reading_that_is_cancelled_within_a_picture_goes_on_to_the_same_reply(seeing, family, stage, monkeypatch):
    with open_model(seeing(family)) as model:
        expected = Conversation(model, **SHORT).ask("the cat", files=[png(1)])
    with open_model(seeing(family)) as model, monkeypatch.context() as patched:
        chat, decode, encode = Conversation(model, **SHORT), native.decode, projector.Projector.encode

        def cancel_in_the_encoder(self, chunk, cancel):
            cancel.value = 1
            return encode(self, chunk, cancel)

        def cancel_in_its_second_batch(contexts, batches, n, cancel, statuses):
            cancel.value |= bool(batches[0].embd) and batches[0].n_tokens == 64
            decode(contexts, batches, n, cancel, statuses)

        if stage == "encoder":
            patched.setattr(projector.Projector, "encode", cancel_in_the_encoder)
        else:
            patched.setattr(native, "decode", cancel_in_its_second_batch)
        assert chat.ask("the cat", files=[png(1)]).finish_reason == "cancelled"
        assert min(contexts(model)[0].tokens, default=0) >= 0
        patched.undo()
        assert chat.ask("the cat", files=[png(1)]).logprobs == expected.logprobs


@pytest.mark.parametrize("family", ["qwen2vl", "mtp"])
def test_a_draft_model_and_a_head_pass_over_pictures(seeing, family, caplog):
    helper = {"draft_model": seeing(family)} if family == "qwen2vl" else {}
    replies = []
    for draft in (0, 7):
        with open_model(seeing(family), sfi=replace(SCOUTING, draft=draft), **helper if draft else {}) as model:
            replies.append(Conversation(model, **SHORT).ask("the cat", files=[png(1, (64, 64))], max_tokens=40))
    assert replies[0].text == replies[1].text
    assert replies[1].sfi.fast_steps and not caplog.records


def test_a_copied_draft_ends_before_a_picture():
    drafter = Drafter([*range(30), -8, -16, 99, *range(27)])
    drafter.follow(27)
    assert drafter.draft(6, [1.0] * 7) == [28, 29]


def test_image_parts_are_the_same_as_files(seeing, encoded):
    with open_model(seeing()) as model:
        chat = Conversation(model, **SHORT)
        as_file = chat.ask("the cat", files=[png(1)])
        messages = [{"role": "user", "content": [image_part(png(1)), {"type": "text", "text": "the cat"}]}]
        assert model.respond(messages, **SHORT).result().text == as_file.text
        assert (model.count_tokens(messages), encoded) == (as_file.prompt_tokens, [192])
        messages[0]["content"][0]["image_url"]["url"] = "file:///a.png"
        with pytest.raises(InputError, match="data: URL"):
            model.respond(messages)
        with pytest.raises(InputError, match="give its file as `documents`"):
            model.respond([{"role": "user", "content": read_files(png(2))[0].text}]).result()


def test_a_picture_stays_with_an_edited_message_and_goes_with_a_deleted_one(seeing, tmp_path):
    with open_model(seeing()) as model:
        chat, path = Conversation(model, **SHORT), tmp_path / "chat.json"
        chat.ask("the cat", files=[png(1)])
        chat.messages[0]["content"] = "Hello " + chat.messages[0]["content"]
        chat.save(path)
        assert json.loads(path.read_bytes())["format_version"] == 2
        assert Conversation.load(path, model, **SHORT).ask("the dog").prompt_tokens > 192
        (damaged := tmp_path / "b.json").write_text(json.dumps(json.loads(path.read_bytes()) | {"pictures": [{}]}))
        with pytest.raises(StateError, match="damaged"):
            Conversation.load(damaged, model)
        chat.messages[0]["content"] = "Hello"
        chat.save(path)
        assert (content := json.loads(path.read_bytes()))["format_version"] == 1 and "pictures" not in content


def test_a_scanned_page_is_read_in_its_place_and_a_skim_leaves_it_out(seeing, encoded, caplog):
    pdf = make_pdf("the cat", picture(), *(words(12, seed) for seed in range(60)))
    with open_model(seeing("llama"), n_ctx=4096) as model:
        chat = Conversation(model, **SHORT)
        reply = chat.stream("the key", files=[pdf])
        reply.result()
        tokens, weights = contexts(model)[0].tokens, responder_of(model).weights
        at = next(at for at, token in enumerate(tokens) if token < 0)
        assert (b"Page 2" in weights.text(tokens[:at]), b"Page 3" in weights.text(tokens[:at])) == (True, False)
        assert reply.pictures_to_read == 1 and encoded
        encoded.clear()
        assert Conversation(model, **SHORT).ask("the key", files=[pdf], skim=True, skim_tokens=300).coverage
    assert not encoded and "scanned pages of file 1 are left out" in caplog.text


def test_scans_count_in_a_refusal_and_a_skim_gets_round_them(seeing):
    files, earlier = [make_pdf("the cat", picture()), b"the dog"], [{"role": "user", "content": [image_part(png())]}]
    with open_model(seeing(), n_ctx=2048) as model:
        chat = Conversation(model, messages=[*earlier, {"role": "assistant", "content": "a"}], **SHORT)
        with pytest.raises(InputError, match=r"in tokens: file 1 4,\d\d\d, .*--skim"):
            chat.ask("the key", files=files)
        assert chat.ask("the key", files=files, overflow="skim").prompt_tokens > 192


def test_a_source_is_a_picture_or_its_page():
    class Letters:
        def piece(self, token):
            return bytes([token]) if token >= 0 else b""

    (pdf,), (photo,) = read_files(make_pdf("the cat", picture(), "the dog")), read_files(png())
    before, after = pdf.text.encode().split(pdf.pictures[0].mark.encode())
    prompt = [*b"user ", *before, *[-8] * 40, *after, *[-16] * 40, *b"why"]
    page, last = range(5 + len(before), 45 + len(before)), range(len(prompt) - 43, len(prompt) - 3)
    for row, place, text in (
        (page[9], "file 1 p. 2", ""),
        (last[0], "picture 1", ""),
        (last[0] - 2, "file 1 p. 3", "the dog"),
    ):
        finder = SourceFinder(prompt, Letters(), [pdf, photo], [(pdf.pictures[0], page), (photo.pictures[0], last)])
        finder.add(np.array([(row, 0.9)], [("row", "i4"), ("share", "f4")]), 0)
        assert row in finder.rows and [(str(each), each.text) for each in finder.sources()] == [(place, text)]


def test_the_time_left_counts_the_encoder():
    forecast = Forecast(0, 320, range(0), [range(10, 110), range(110, 210), range(210, 310)])
    assert forecast.after(10, 0.01) is None
    assert forecast.after(110, 5.1, 5.0) == pytest.approx(10.2, abs=0.1)


def test_a_model_that_cannot_see_refuses_before_it_reads(seeing, tiny, tmp_path, monkeypatch, caplog):
    (tmp_path / "a.txt").write_text("the cat")
    (tmp_path / "a.png").write_bytes(png())
    seeing_model(repository := tmp_path / "maker" / "Seer-GGUF", "llama")
    monkeypatch.setattr("sfi_gguf.models.lmstudio.folder", lambda: tmp_path)
    monkeypatch.setattr("sfi_gguf.models.hub.snapshots", list)
    monkeypatch.setenv("SFI_GGUF_CACHE", str(repository))
    with open_model(tiny()) as model, caplog.at_level(logging.WARNING):
        chat = Conversation(model, **SHORT)
        with pytest.raises(InputError, match=r"a\.png is a picture, and .* cannot see; .* such as maker/Seer-GGUF"):
            chat.ask("why", files=[tmp_path / "a.txt", tmp_path / "a.png"])
        with pytest.raises(InputError, match=r"is a scan, .* run OCR"):
            chat.ask("why", files=[make_pdf(picture())])
        with pytest.raises(InputError, match="cannot see"):
            model.respond([{"role": "user", "content": [image_part(png())]}]).result()
        assert not (model.can_see or contexts(model))
        chat.ask("why", files=[tmp_path / "a.*", make_pdf("Words", picture())])
        assert [each.text for each in chat.split(chat.messages[0])[0]] == ["the cat", "--- Page 1 ---\nWords"]
        assert "a.png, since the model cannot see" in caplog.text and "no text on page 2" in caplog.text
        earlier = [{"role": "user", "content": [image_part(png())]}, {"role": "assistant", "content": "a"}]
        assert Conversation(model, messages=earlier, **SHORT).ask("why").reply_tokens


def test_a_wrong_projector_gets_an_error_and_text_still_works(seeing, tiny, tmp_path, caplog):
    with pytest.raises(ModelError, match="not a projector"):
        Model(tiny(), mmproj=tiny())
    with open_model(tiny(), mmproj=write_projector(tmp_path / "p.gguf", "idefics3", n_outputs=64)) as model:
        with pytest.raises(ModelError, match=r"cannot load the projector .*--mmproj"):
            Conversation(model, **SHORT).ask("why", files=[png()])
        assert Conversation(model, **SHORT).ask("why").reply_tokens
    (path := seeing_model(tmp_path / "m", "llama")).with_name("mmproj-F32.gguf").write_bytes(b"GGUF")
    with open_model(path) as model:
        assert not model.can_see and "cannot see pictures" in caplog.text


def test_a_projector_counts_in_the_memory_plan(seeing, monkeypatch):
    monkeypatch.setattr(host, "ram", lambda: host.Ram(8 << 30, 4 << 30))
    with open_model(seeing(), mmproj=False) as blind, open_model(seeing()) as model:
        free = [responder_of(each).pool.capacity._available for each in (blind, model)]
        assert (blind.can_see, model.can_see) == (False, True)
    assert free[0] - free[1] == responder_of(model).sight.file.n_bytes


@pytest.mark.slow
def test_a_chat_without_pictures_loads_neither_mtmd_nor_pillow(seeing):
    code = (
        "import sys, sfi_gguf; chat = sfi_gguf.Conversation(sys.argv[1]); chat.ask('a', files=[b'b'], max_tokens=1);"
        "print(chat.model.can_see, [name for name in sys.modules if 'mtmd' in name or name in ('PIL', 'pydantic')])"
    )
    assert subprocess.check_output([sys.executable, "-c", code, seeing()], text=True) == "True []\n"


def test_smolvlm_reads_a_number(smolvlm):
    image = Image.new("RGB", (800, 200), "white")
    ImageDraw.Draw(image).text((200, 30), "7305", fill="black", font=ImageFont.load_default(130))
    with Model(smolvlm) as model:
        result = Conversation(model, temperature=0).ask("What number is in the picture?", files=[saved(image)])
    assert "7305" in result.text and str(result.sources[0]) == "picture 1"
