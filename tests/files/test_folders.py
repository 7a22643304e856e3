"""Folders and patterns."""

import json
import os
import random
import shutil
import subprocess
from pathlib import Path

import pytest
from kernel_runner import need

from sfi_gguf import InputError, read_files
from sfi_gguf.chat import document
from sfi_gguf.files import folders

PNG = b"\x89PNG\r\n\x1a\n\x00\x00\x00\rIHDR"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "USERPROFILE", "XDG_CONFIG_HOME"):  # where Git's settings are
        monkeypatch.setenv(name, str(tmp_path / ".home"))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")


def make(*names, **contents):
    for name, content in ({name: name.encode() for name in names} | contents).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content)


def names(*files, **options):
    return [Path(each.name).as_posix() for each in read_files(files, **options)]


@pytest.mark.skipif(os.name == "nt", reason="needs links and a named pipe")
def test_a_folder_skips_what_is_not_its_text_in_one_line(caplog):
    make("secret", "p/b.py", "p/a/z.md", "p/.env", "p/out/x", **{"p/.gitignore": b"out/", "p/e": b"\n", "p/i": PNG})
    make(**{"p/bad.pdf": b"%PDF-1.7"})
    Path("p/key").symlink_to("../secret")
    Path("p/a/up").symlink_to("../..")
    os.mkfifo("p/pipe")
    assert names("p") == ["p/a/z.md", "p/b.py"]
    (line,) = (record.message for record in caplog.records if record.name == "sfi_gguf")
    assert line.startswith(
        "p: took 2 files, and skipped 1 binary, 1 empty, 2 hidden, 1 image (a pattern such as *.png takes those), "
        "1 in .gitignore, 2 linked, 1 unreadable (p/bad.pdf"
    )
    assert names("p", encoding="cp1250") == ["p/a/z.md", "p/b.py"]


def test_every_gitignore_of_the_repository_counts():
    make("r/src/a.py", "r/src/a.log", "r/src/keep.log", "r/src/top", "r/src/sub/top", "r/src/mine", "r/build/x.c")
    rules = {".gitignore": b"*.py", "r/.gitignore": b"\xef\xbb\xbf*.log\r\nbuild/\r\n!\r\n[z-a]\r\n"}
    make(**rules, **{"r/src/.gitignore": b"!keep.log\n/top", "r/.git/info/exclude": b"mine"})
    assert names("r") == names("r/src/") == ["r/src/a.py", "r/src/keep.log", "r/src/sub/top"]
    assert names("r/build") == ["r/build/x.c"]  # it was asked for


def git(*arguments):
    need("git", shutil.which("git"))
    return subprocess.run(["git", *arguments], check=True, capture_output=True, encoding="utf-8").stdout


def test_a_list_of_what_to_keep():
    make("doc/deep/a.md", "doc/b.txt", **{".gitignore": b"*\n!*/\n!*.md"})
    assert names(".") == ["doc/deep/a.md"]


@pytest.mark.parametrize("seed", range(60))
def test_a_folder_is_what_git_lists(seed):
    rng = random.Random(seed)
    folders = ["", "a/", "b/", "a/b/", "a/a/", "a/b/c d/", "A.md/" if seed % 2 else "é/"]
    files = [folder + name for folder in folders for name in rng.sample(["x", "x.md", "Y.MD", "y.c", "#z", "[x]"], 3)]
    parts = ["*", "**", "a", "b", "c d", "x", "*.md", "?", "[a-x]", "[!a]*", "x*", "\\#z", "\\[x]", "é", "{a,b}"]

    def rules():
        ends = [(rng.choice(["", "", "!", "!", "/", "!/"]), rng.choice(["", "", "/", " ", "\r"])) for _ in range(3)]
        lines = [start + "/".join(rng.choices(parts, k=rng.choice([1, 1, 2, 3]))) + end for start, end in ends]
        return "\n".join(lines).encode()

    git("init", "--quiet", "r")
    places = ["r/.gitignore", "r/a/.gitignore", "r/a/b/.gitignore", "r/.git/info/exclude", ".home/git/ignore"]
    make(*(f"r/{file}" for file in ["kept", *files]), **{place: rules() for place in rng.sample(places, 3)})
    git("-C", "r", "config", "core.ignorecase", rng.choice(["true", "false"]))
    git("-C", "r", "--literal-pathspecs", "add", "--force", "kept", *rng.sample(files, 2))
    listed = git("-C", "r", "ls-files", "-zco", "--exclude-standard").split("\0")[:-1]
    assert sorted(names("r")) == sorted(f"r/{file}" for file in listed if not file.endswith(".gitignore"))
    assert names("r/**/*") == names("r")


def test_a_repository_in_a_folder_has_only_its_own_rules():
    git("init", "--quiet", "all/one")
    make("all/a.log", "all/one/b.log", "all/one/c", **{"all/.gitignore": b"*.log", "all/one/.git/info/exclude": b"c"})
    make(**{"all/one/.git/index": b"damaged"})
    assert names("all") == ["all/one/b.log"]


def test_patterns_and_repeats():
    make("n/b.md", "n/a.md", "n/c.txt", "n/deep/d.md", "[x].md", "-")
    assert names("n/*.md") == ["n/a.md", "n/b.md"]
    assert names("n/b.md", "n/**/*.md", Path("n/a.md").absolute()) == ["n/b.md", "n/a.md", "n/deep/d.md"]
    assert names("n/*") == names("n")
    assert names("[x].md") == ["[x].md"]
    assert len(names(".")) == 6  # and none is standard input


@pytest.mark.skipif(os.name == "nt", reason="needs links")
@pytest.mark.parametrize("pattern", ["p/**/*", "p/**", "p/*", "*/", "[p]/**/*.md", "**/*.md", "?/**/**/*d"])
def test_a_pattern_skips_what_a_folder_skips(caplog, pattern):
    make("p/a.md", "p/src/b.md", "p/made.md", "p/out/c.md", "p/.old/d.md", ".outside/e.md")
    make(**{"p/.gitignore": b"out/\nmade.md"})
    Path("p/link.md").symlink_to("../.outside/e.md")
    Path("p/src/linked").symlink_to("../../.outside")
    assert names(pattern) == names("p") == ["p/a.md", "p/src/b.md"]
    assert "2 in .gitignore, 2 linked" in caplog.messages[0]


def test_a_pattern_counts_only_what_it_matches_and_reads_the_folder_that_it_names(caplog):
    make("r/a.md", "r/a.log", "r/out/b.md", "r/.ci/c.md", "r/.git/HEAD", **{"r/.gitignore": b"out/\n*.log"})
    assert names("r/*.md", "r/out/*.md", "r/.ci/*") == ["r/a.md", "r/out/b.md", "r/.ci/c.md"]
    assert not caplog.text
    with pytest.raises(InputError, match=r"no text in r/\*.log: 1 in .gitignore"):
        names("r/*.log")


BODY = "QUJD" * 16
KEY = f"-----BEGIN OPENSSH PRIVATE KEY-----\n{BODY}\n-----END OPENSSH PRIVATE KEY-----\n"
SECRETS = {
    "deploy": KEY.encode(),
    "saved by notepad.txt": KEY.replace("\n", "\r\n").encode("utf-16"),
    "site.pem": f"-----BEGIN RSA PRIVATE KEY-----\nProc-Type: 4,ENCRYPTED\nDEK-Info: AES,0A\n\n{BODY}".encode(),
    "backup.asc": f"-----BEGIN PGP PRIVATE KEY BLOCK-----\n\n{BODY}".encode(),
    "project-1a2b.json": json.dumps({"type": "service_account", "private_key": KEY}).encode(),
    "values.yaml": f"tls:\n  key: |\n    -----BEGIN PRIVATE KEY-----\n    {BODY}".encode(),
    "work.ppk": b"PuTTY-User-Key-File-3: ssh-ed25519\nEncryption: none",
    "age.txt": b"AGE-SECRET-KEY-1" + b"Q" * 58,
    "aws.ini": b"[default]\naws_secret_access_key = " + b"a" * 40,
    "cluster.yaml": f"users:\n- user:\n    client-key-data: {BODY}".encode(),
    "site.P12": b"0\x82\0\0",
    **dict.fromkeys(["credentials", "Credentials.json", "client_secret_1.json", "secrets.yml", "prod.env"], b"a=b"),
    **dict.fromkeys(["_netrc", "terraform.tfstate", "me_accessKeys.csv", "Chrome Passwords.csv", "token.json"], b"a=b"),
}


@pytest.mark.parametrize("name", SECRETS)
def test_keys_and_credentials_are_skipped_and_named(caplog, name):
    make("p/a.md", **{f"p/{name}": SECRETS[name]})
    for given in ("p", "p/*", document.Matches(["p/a.md", f"p/{name}"])):
        caplog.clear()
        assert names(given) == ["p/a.md"]
        assert f"{name} (a key or credentials" in caplog.text


def test_a_key_is_read_if_it_is_named():
    make("p/a.md", "p/credentials", **{"p/key": KEY.encode(), "q/key": KEY.encode()})
    assert names("p", "p/key", document.Matches(["p/credentials"])) == ["p/a.md", "p/key", "p/credentials"]
    with pytest.raises(InputError, match=r"no text in q: q.key \(a key or credentials"):
        names("q")


def test_what_only_speaks_of_keys_is_read():
    make("p/credentials.py", "p/secrets.md", "p/example.env", "p/tokenizer.json", "p/id_rsa.pub")
    make(**{"p/a.py": b'HEAD = "-----BEGIN PRIVATE KEY-----"', "p/b.md": b"aws_secret_access_key = YOUR_KEY"})
    make(**{"p/cert.pem": f"-----BEGIN CERTIFICATE-----\n{BODY}".encode()})
    assert len(names("p")) == 8


def test_nothing_to_read():
    make(**{"p/i.png": PNG})
    with pytest.raises(InputError, match="no text in p: 1 image"):
        names("p")
    with pytest.raises(InputError, match=r"no text in \*.md: it has no files"):
        names("*.md")


def test_limits(monkeypatch):
    make("p/a", "p/b/c/d", **{"p/big": b"x" * 99})
    for module, limit, cause in [
        (folders, "MAX_FILES", "over 1 files"),
        (folders, "MAX_DEPTH", "over 1 folders deep"),
        (document, "MAX_CHARACTERS", r"largest so far: p.a \(3\)"),
    ]:
        with monkeypatch.context() as patch, pytest.raises(InputError, match=cause):
            patch.setattr(module, limit, 1)
            names("p")
