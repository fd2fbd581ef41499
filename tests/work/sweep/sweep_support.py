import json
from pathlib import Path

# Notes each run in the file $RUNS. Items that start with "wait" go on only once $GATE exists.
NOTING = [
    "sh",
    "-c",
    'echo "$1" >>"$RUNS"; echo "$1"; case $1 in wait*) until [ -e "$GATE" ]; do sleep 0.02; done;; '
    "bad*) exit 3;; esac",
    "sh",
    "{}",
]


def listing(*items):
    Path("items.txt").write_text("".join(f"{item}\n" for item in items))
    return ["--items", "items.txt", "--env", f"RUNS={Path.cwd()}/runs", "--env", f"GATE={Path.cwd()}/gate"]


def runs():
    return sorted(Path("runs").read_text().split()) if Path("runs").exists() else []


def open_gate():
    Path("gate").touch()


def shelf(name, folder="out"):
    """The result.json of each try on a shelf, by its folder's name."""
    found = sorted(Path(folder, name).glob("*/result.json"))
    return {path.parent.name: json.loads(path.read_text()) for path in found}
