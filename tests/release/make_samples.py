"""Makes the samples beside this file with the installed reef_azbatch. README.md says how to run it."""

import contextlib
import getpass
import io
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

from azure.storage.blob import BlobServiceClient
from offline_nodes import add_pool, wheel

from reef_azbatch import Sweep
from reef_azbatch.testing import BatchEmulator

CLI = [sys.executable, "-m", "reef_azbatch.cli"]
# The nodes' own variables steer the programs, so that no sample holds a path. Each run is noted in
# the file SAMPLE_RUNS. While SAMPLE_TROUBLE is set, the item "bad" fails and "slow" never ends.
ITEMS = "one\nbad\ntwo words\nslow\ndrei-ä\n"
WORK = """\
#!/bin/sh
item=${1#in/}
echo "$item" >>"$SAMPLE_RUNS"
case $SAMPLE_TROUBLE/$item in
    yes/bad) echo "no good" >&2; exit 3;;
    yes/slow) exec sleep 600;;
esac
mkdir -p made/empty
echo "$(cat data/prefix.txt) $item" >made/result.txt
echo "$GREETING $item"
"""
SHIPPED = {"work.sh": WORK, "data/prefix.txt": "made from\n"}
MODULE = {"shout.py": "import sys\n\nprint(sys.argv[1].upper())\n"}
WITH_MODULE = ["sh", "-c", './work.sh "$1" && python -m shout "$1"', "sh", "{}"]
OPTIONS = ["-n", "1", "--env", "GREETING=hello", "--output", "made"]
FILES = ["--file", "work.sh", "--file", "data"]

DRIVER = """\
import sys
from pathlib import Path

from reef_azbatch import Allocated, ResourceManager

with ResourceManager() as manager:
    manager.request(1)
    container = next(event for event in manager.events() if isinstance(event, Allocated)).container
    container.launch(["sh", "-c", "echo first >a.txt"], outputs=["a.txt"]).wait()
    container.launch(["sh", "-c", "echo second >b.txt"], outputs=["b.txt"], output_folder="named").wait()
    container.launch(["sh", "-c", "echo out of luck >&2; exit 5"]).wait()
Path("summary").mkdir()
Path("summary/total.txt").write_text(f"{sys.argv[1]} epochs\\n")
Path("notes.txt").write_text("changed\\n")
print("trained")
print("a warning", file=sys.stderr)
"""
SCRIPT = """\
import functools
import os
import time

import units

from reef_azbatch import Sweep

OFFSETS = {"length": 100}


class Refused(Exception):
    pass


class Reading:
    def __init__(self, item, size):
        self.item, self.size = item, size

    def label(self):
        return f"{self.item}: {self.size}"


@functools.cache
def size_of(item):
    return units.double(len(item)) + OFFSETS["length"]


def measure(item):
    with open(os.environ["SAMPLE_RUNS"], "a", encoding="utf-8") as runs:
        print(item, file=runs)
    if os.environ.get("SAMPLE_TROUBLE") and item == "bad":
        raise Refused("no good")
    if os.environ.get("SAMPLE_TROUBLE") and item == "slow":
        time.sleep(600)
    if item == "one":
        return {"size": size_of(item)}
    with open("data/prefix.txt") as file:
        return Reading(f"{os.environ['GREETING']}, {file.read().strip()} {item}", size_of(item))


with open("items.txt", encoding="utf-8") as file:
    items = file.read().splitlines()
options = {"files": ["data"], "env": {"GREETING": "hello"}, "max_workers": 1, "send_keys": True}
print(Sweep.start(measure, items, **options).id)
"""


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text, encoding="utf-8")
        Path(name).chmod(0o755 if text.startswith("#!") else 0o644)


def output_of(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def wait_for_slow_item(settled):
    runs = Path(os.environ["SAMPLE_RUNS"])
    while not (runs.exists() and "slow" in runs.read_text() and settled()):
        time.sleep(0.1)


def make_run():
    write({"reef-azbatch.toml": 'journal = "journals"\n'})
    code = 'mkdir -p made/empty; echo $REEF_RANK >made/rank; [ $REEF_RANK = 0 ] || cat "no such file"'
    arguments = ["run", "-n", "2", "--output", "made", "--", "sh", "-c", code]
    subprocess.run([*CLI, *arguments], check=False)
    return {"arguments": arguments, "id": os.listdir("reef-results")[0]}


def stopped_map(stop, *arguments):
    arguments = ["map", "--results", "out", *OPTIONS, *arguments]
    with subprocess.Popen([*CLI, *arguments]) as process:
        wait_for_slow_item(lambda: len([*Path("out").glob("[df]*/*")]) == 3)
        process.send_signal(stop)
    return {"arguments": arguments}


def make_map():
    write({"items.txt": ITEMS, **SHIPPED})
    return stopped_map(signal.SIGINT, "--items", "items.txt", *FILES, "--", "./work.sh")


def make_map_of_files():
    write({f"in/{item}": item for item in ("bad", "one", "other", "slow", "two words")} | SHIPPED)
    return stopped_map(signal.SIGINT, "--each", "in/*", *FILES, "--", "./work.sh")


def make_map_of_project():
    private = {
        ".env": "COLOUR=blue\n",
        ".git/HEAD": "ref: refs/heads/main\n",
        ".venv/pyvenv.cfg": "home = .\n",
    }
    write(
        {"items.txt": ITEMS, "reef-azbatch.toml": 'modules = ["shout.py"]\n', **SHIPPED, **MODULE, **private}
    )
    return stopped_map(signal.SIGKILL, "--items", "items.txt", "--file", ".", "--", *WITH_MODULE)


def make_job():
    write({"driver.py": DRIVER, "notes.txt": "as shipped\n"})
    id = output_of(*CLI, "submit", "--detach", "--send-keys", "--file", "notes.txt", "driver.py", "3")
    output_of(*CLI, "logs", "-f", id)
    return {"id": id}


def stopped_sweep(*command):
    sweep = Sweep(output_of(*command))
    wait_for_slow_item(lambda: sweep.progress().missing == 2)
    sweep.cancel()
    sweep.fetch("out")
    return {"id": sweep.id, "job_id": sweep.job().id, "python": list(sys.version_info[:2])}


def make_sweep_of_command():
    write({"items.txt": ITEMS, "reef-azbatch.toml": 'modules = ["shout.py"]\n', **SHIPPED, **MODULE})
    detach = ["map", "--detach", "--send-keys", "--items", "items.txt"]
    return stopped_sweep(*CLI, *detach, *OPTIONS, *FILES, "--", *WITH_MODULE)


def make_sweep_of_function():
    write(
        {"items.txt": ITEMS, "main.py": SCRIPT, "units.py": "def double(x):\n    return 2 * x\n", **SHIPPED}
    )
    return stopped_sweep(sys.executable, "main.py")


def make_sweep_with_requirements():
    write({"items.txt": ITEMS, **SHIPPED})
    Path("requirements.txt").write_text(wheel("wheels", "shout", files=MODULE))
    write({"reef-azbatch.toml": 'pool_id = "bare"\nrequirements = ["requirements.txt"]\n'})
    detach = ["map", "--detach", "--send-keys", "--items", "items.txt"]
    return stopped_sweep(*CLI, *detach, *OPTIONS, *FILES, "--", *WITH_MODULE)


def save_blobs(connection_string, folder):
    """Returns what is known about each blob besides its content, oldest first."""
    service, found = BlobServiceClient.from_connection_string(connection_string), []
    for container in (service.get_container_client(item.name) for item in service.list_containers()):
        for blob in container.list_blobs(include=["metadata"]):
            (path := folder / blob.container / blob.name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(container.download_blob(blob.name).readall())
            found.append(blob)
    return [
        {"container": blob.container, "name": blob.name, "type": blob.blob_type, "metadata": blob.metadata}
        for blob in sorted(found, key=lambda blob: blob.last_modified)
    ]


def anonymous(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


def make(name, top):
    (top / "home").mkdir(parents=True)
    os.chdir(top / "home")
    with contextlib.closing(BatchEmulator(Path("reef-results"))) as emulator:
        os.environ.update(emulator.environment, SAMPLE_RUNS=f"{top}.runs", REEF_AZBATCH_POLL_INTERVAL="0.25")
        steering = {"SAMPLE_RUNS": f"{top}.runs", "SAMPLE_TROUBLE": "yes"}
        emulator.configure(task_environment=steering)
        if name == "sweep_with_requirements":
            add_pool(emulator, top.with_suffix(".nodes"), **steering)
        facts = globals()[f"make_{name}"]()
        storage = emulator.settings.storage_connection_string
        if name == "sweep_with_requirements":  # It has staged a copy of the whole package.
            BlobServiceClient.from_connection_string(storage).delete_container("reef-inputs")
        facts["blobs"] = [] if "arguments" in facts else save_blobs(storage, top / "blobs")
    (top / "sample.json").write_text(json.dumps(facts, indent=1))
    with tarfile.open(fileobj=(plain := io.BytesIO()), mode="w") as tar:
        tar.add(top, ".", filter=anonymous)
    # Nothing inside is compressed, so this also searches the inner tars and the pickles.
    private = [emulator.settings.access_key, re.search("AccountKey=([^;]+)", storage)[1], "sig=", sys.prefix]
    private += [sys.base_prefix, str(Path.home()), socket.gethostname(), getpass.getuser()]
    for text in private:
        if re.search(rb"(?<!\w)%b(?!\w)" % re.escape(text.encode()), plain.getvalue()):
            sys.exit(f"The sample {name} would hold {text}.")
    with tarfile.open(Path(__file__).with_name(f"{name}.tar.gz"), "x:gz") as tar:
        tar.add(top, ".", filter=anonymous)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="samples-") as scratch:
        os.environ.update(XDG_STATE_HOME=scratch, PYTHONDONTWRITEBYTECODE="1")
        for name in sys.argv[1:]:
            make(name, Path(scratch, name))
