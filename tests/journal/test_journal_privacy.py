"""The ways in which a failing program may print a secret."""

import json
from types import SimpleNamespace
from urllib.parse import quote

import pytest

from reef_azbatch.journal.privacy import Redactor, program_name, without_arguments
from reef_azbatch.protocol.contract import STDERR_TAIL_BYTES

KEY = "SECRET+of/the+storage+account00=="
PASSWORD = "SECRET\\pa'ss\"é"
PEM = "-----BEGIN-----\nSECRET-line-1\nSECRET-line-2\n-----END-----\n"


def redact(text):
    settings = SimpleNamespace(access_key=None, docker_password=None)
    settings.storage_connection_string = f"AccountName=mine;AccountKey={KEY}"
    env = {b"PEM": PEM.encode()}
    return Redactor(settings, {b"PASSWORD": PASSWORD.encode(), b"READ": b"SECRET-of-a-file\n"})(text, env)


@pytest.mark.parametrize(
    "printed",
    [
        KEY,
        quote(KEY, ""),
        repr(PASSWORD),
        json.dumps(PASSWORD),
        repr(PEM),
        PEM.splitlines()[1],
        "SECRET-of-a-file",
        "Bearer eyJhbGciOiJub25lIn0.eyJzdWIiOiJtZSJ9.SECRET",
    ],
)
def test_a_secret_is_blotted_out_in_part_or_escaped(printed):
    text = redact(f"Refused {printed} twice")
    assert "SECRET" not in text
    assert (text.split()[0], text.split()[-1]) == ("Refused", "twice")


@pytest.mark.parametrize(
    ("printed", "kept"),
    [
        ("host=db password=hunter2 port=1", "host=db password=*** port=1"),
        ("Error: GITHUB_TOKEN = 'a b' is bad", "Error: GITHUB_TOKEN = *** is bad"),
        ("db.password: two words\nnext", "db.password: ***\nnext"),
        (r'{"apiKey": "a\"b c", "clientSecret":"d", "n": 1}', '{"apiKey": ***, "clientSecret":***, "n": 1}'),
        (r'"{\"token\": \"a b\"}"', r'"{\"token\": ***'),
        (r"a\ntoken=b c", r"a\ntoken=*** c"),
        ('token=a,secret="b c" d', "token=*** d"),
        ("\x1b[36mtoken\x1b[0m=\x1b[35mabc\x1b[0m", "token=***"),
        ("X-Api-Key: abc\nAuthorization: Basic YTpi\nHost: h", "X-Api-Key: ***\nAuthorization: ***\nHost: h"),
        ("sent bearer abc.def-123 twice", "sent bearer *** twice"),
        ("a\n-----BEGIN RSA PRIVATE KEY-----\nabc\n-----END RSA PRIVATE KEY-----\nb", "a\n***\nb"),
        ("a -----BEGIN PRIVATE KEY-----\nabc", "a ***"),
        ("abc\ndef\n-----END OPENSSH PRIVATE KEY-----\nb", "***\nb"),
    ],
)
def test_a_secret_is_known_by_its_name_or_its_form(printed, kept):
    assert redact(printed) == kept


def test_other_pairs_stay():
    text = "KeyError: 'HF_TOKEN'\nmax_tokens=5 tokenizer: bert key=a secret==0.8 Token::new"
    assert redact(text) == text


def test_the_drivers_own_credentials_are_blotted_out(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_abcdefgh")
    monkeypatch.setenv("HF_MODEL", "bert-base-cased")

    assert redact("hf_abcdefgh cannot read bert-base-cased") == "*** cannot read bert-base-cased"


@pytest.mark.parametrize(
    "part",
    ["://", "://@", "eyJ-", "a_", "aB", "token=", "token:'", '"', "a ", "\\n", "-----BEGIN PRIVATE KEY-----"],
)
def test_hostile_text_is_redacted_in_linear_time(part):
    # In quadratic time, this would outlast the limit on a test.
    assert len(redact(part * 300_000)) < 5000


@pytest.mark.parametrize("rest", ["\nline", " word"])
@pytest.mark.parametrize("start", ["CRET-of-a-file", "g=CRET&sp=r"])
def test_a_secret_that_the_tail_of_stderr_begins_in_is_dropped(start, rest):
    text = redact((start + rest * 1000)[: STDERR_TAIL_BYTES - 3] + "end")
    assert "CRET" not in text
    assert text.count(rest) > 600
    assert text.endswith("end")


@pytest.mark.parametrize("command", ["tool --key a/SECRET", "/bin/tool\t--key\tSECRET", "tool=SECRET"])
def test_a_command_line_given_as_the_program_keeps_its_first_word(command):
    assert without_arguments(command, f"{command!r} was not found") == ("tool", "'tool ***' was not found")


@pytest.mark.parametrize("path", ["tool", "/my project/tool", "C:\\Program Files\\tool"])
def test_only_a_programs_name_is_kept(path):
    assert program_name(path) == "tool"
