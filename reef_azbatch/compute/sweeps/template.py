"""Puts an item into a command, as data and never as code."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from reef_azbatch.errors import BadInput

MARK = "{}"


@dataclass(frozen=True)
class Interpreter:
    """A program that takes code on its command line. Each list of options is separated by spaces."""

    names: str  # A regular expression. A version may follow.
    example: str  # Arguments that pass the item as data.
    code: str = ""  # Options whose value is code.
    valued: str = ""  # Other options that take a value.
    glued: str = ""  # Options whose value, if they have one, is the rest of their word.
    last: str = ""  # Options after whose value the words belong to the script.
    operands: int | None = 0  # How many operands are code, or None for all...
    only_after: str = ""  # ...if one of these options is given,
    unless: str = ""  # ...and none of these.
    mixed: bool = False  # Whether options may follow operands.
    braces: str = "{ }"  # How its code can have empty braces.


_SHELL = Interpreter(
    "sh|ash|bash|csh|dash|ksh|mksh|tcsh|zsh",
    "-c '... \"$1\" ...' sh {}",
    valued="-o -O +o +O --rcfile --init-file",
    operands=1,
    only_after="-c",
    braces=r"\{\}",
)
INTERPRETERS = (
    _SHELL,
    Interpreter("fish", "-c '... $argv[1] ...' {}", code="-c --command -C --init-command", braces=r"\{\}"),
    Interpreter(
        "python|pypy|ipython",
        "-c 'import sys; ... sys.argv[1] ...' {}",
        code="-c",
        valued="-m -W -X --check-hash-based-pycs",
        last="-c -m",
        braces="{ }, or {0} for format",
    ),
    Interpreter("perl", "-e '... $ARGV[0] ...' -- {}", code="-e -E", valued="-I", glued="-i -F -M -m -x -D"),
    Interpreter("ruby", "-e '... ARGV[0] ...' -- {}", code="-e", valued="-I -r -C -E", glued="-i -F -x -W"),
    Interpreter(
        "node|nodejs|bun",
        "-e '... process.argv[1] ...' -- {}",
        code="-e --eval",
        valued="-r --require --import --input-type",
        operands=1,
        only_after="-p --print",
        unless="-e --eval",
    ),
    Interpreter("Rscript", "-e '... commandArgs(TRUE)[1] ...' {}", code="-e"),
    Interpreter("R", "-e '... commandArgs(TRUE)[1] ...' --args {}", code="-e", valued="-f", last="-f --args"),
    Interpreter("julia", "-e '... ARGS[1] ...' -- {}", code="-e -E --eval --print", valued="-t -p -L -J"),
    Interpreter("php", "-r '... $argv[1] ...' -- {}", code="-r -B -R -E", valued="-d -c -f", last="-f"),
    Interpreter("lua|luajit", "script.lua {}", code="-e", valued="-l"),
    Interpreter("octave|octave-cli", "script.m {}", code="--eval", valued="-p --path"),
    Interpreter("matlab", "-batch \"... getenv('REEF_ITEM') ...\"", code="-batch -r", mixed=True),
    Interpreter("gnuplot", "-c script.gp {}", code="-e", valued="-c", last="-c", mixed=True),
    Interpreter("pwsh|powershell", "-File script.ps1 {}", operands=None, only_after="-c -Command -command"),
    Interpreter(
        "awk|gawk|mawk|nawk",
        "-v item={} '... item ...' FILE",
        code="-e --source",
        valued="-f --file -E -F -v --assign -i -l",
        operands=1,
        unless="-f --file -E -e --source",
    ),
    Interpreter(
        "sed",
        "SCRIPT {}; to put it into a text, use perl -pe 's/OLD/$ENV{REEF_ITEM}/'",
        code="-e --expression",
        valued="-f --file -l",
        glued="-i",
        operands=1,
        unless="-f --file -e --expression",
        mixed=True,
    ),
    Interpreter(
        "jq",
        "'... $item ...' FILE --arg item {}",
        valued="-L --indent",
        operands=1,
        unless="-f --from-file",
        mixed=True,
    ),
    Interpreter("psql", "-v item={} -f query.sql", code="-c --command", valued="-d -h -U -v -f", mixed=True),
    Interpreter("su", "USER -c '... \"$1\" ...' sh {}", code="-c --command", mixed=True),
    Interpreter("env", "PROGRAM {}", code="-S --split-string", valued="-u -C"),
)
# Programs that run their arguments as a command.
_WRAPPERS = re.compile(
    "env|sudo|doas|timeout|time|nice|ionice|nohup|setsid|stdbuf|taskset|numactl|chrt|xargs|busybox|xvfb-run|"
    "uv|uvx|pipx|poetry|pdm|hatch|pipenv|pixi|conda|mamba|micromamba|npx|bundle|mpirun|mpiexec|run|exec"
)
# jq's options that take a name and a value.
_TAKE_TWO = ("--arg", "--argjson", "--slurpfile", "--rawfile")
_LOOKS_LIKE_CODE = re.compile(r"""[\s(;'"]""")


def fill(command: Sequence[str], item: str) -> list[str]:
    if any(MARK in word for word in command):
        return [word.replace(MARK, item) for word in command]
    return [*command, item]


def refuse_item_as_code(command: Sequence[str]) -> None:
    """Raises BadInput if a program in the command, even behind `env` or `uv run`, would run the item."""
    words = fill(command, MARK)
    is_program = True
    for index, word in enumerate(words):
        name = PurePosixPath(word).name
        known = next((i for i in INTERPRETERS if re.fullmatch(rf"({i.names})(-?\d[\d.]*t?)?", name)), None)
        for code in _code(known, words[index + 1 :]) if known else ():
            # Elsewhere the name may be only an argument, as in `grep awk {}`.
            if known and MARK in code and (is_program or known is _SHELL or _LOOKS_LIKE_CODE.search(code)):
                raise BadInput(
                    f"The item would become part of the code that {name} runs, where a space, a quote or a $ "
                    f"in it changes the program. Pass it as an argument, {name} {known.example}, or read the "
                    f"variable REEF_ITEM. If the braces belong to the code, write {known.braces}, or ship "
                    "the code as a file."
                )
        # What a wrapper takes before its program: options, their values, variables and numbers.
        follows_option = index > 0 and words[index - 1].startswith("-") and words[index - 1] != "--"
        is_setting = index > 0 and re.match(r"[-\d]|\w+=", word)
        is_program = is_program and bool(_WRAPPERS.fullmatch(name) or is_setting or follows_option)


def _code(interpreter: Interpreter, arguments: Sequence[str]) -> Iterator[str]:
    """The arguments, or their ends, that the interpreter reads as code."""
    code, last, glued = interpreter.code.split(), interpreter.last.split(), interpreter.glued.split()
    valued, switches = code + interpreter.valued.split(), interpreter.only_after.split()
    given: set[str] = set()
    operands: list[str] = []
    words = iter(arguments)
    for word in words:
        if word == "--":
            break
        if len(word) < 2 or word[0] not in "-+":
            operands.append(word)
            if interpreter.mixed:
                continue
            break
        if word in _TAKE_TWO:
            next(words, None)
            next(words, None)
        for option, rest in _options(word, valued + switches):
            given.add(option)
            if option in valued:
                value = rest or next(words, "")
                if option in code:
                    yield value
            if option in last:
                return
            if option in valued or option in glued:
                break
    if (not switches or given.intersection(switches)) and not given.intersection(interpreter.unless.split()):
        yield from [*operands, *words][: interpreter.operands]


def _options(word: str, known: list[str]) -> Iterator[tuple[str, str]]:
    """Each option that a word may hold, with what follows it there: `-Ic` is `-I` and `-c`."""
    if word.startswith("--") or word in known:
        option, _, value = word.partition("=")
        yield option, value
    else:
        yield from ((word[0] + word[at], word[at + 1 :]) for at in range(1, len(word)))
