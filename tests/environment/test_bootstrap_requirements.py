"""Requirements and modules as people write and save them."""

import os
from pathlib import Path

import pytest
from bare_nodes import project, wheel, write

from reef_azbatch import SettingsError
from reef_azbatch.environment import local_files
from reef_azbatch.environment.requirements import gather


def lines(*items, file="requirements.txt"):
    return gather(items, Path("reef-results"))[file].decode().splitlines()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(encoding, ending):
    text = "# Café\nnumpy==2.1  # why\n\n  six==1 \\\n--hash=sha256:ab\nrich[jupyter] ; os_name == 'posix'"
    Path("r.txt").write_bytes(text.replace("\n", ending).encode(encoding))

    assert lines("r.txt") == ["numpy==2.1", "six==1 --hash=sha256:ab", "rich[jupyter] ; os_name == 'posix'"]


def test_includes_are_found_beside_their_file_and_constraints_stay_constraints():
    write("needs/dev.txt", "-r base.txt\n--constraint=limits.txt\n-e .[test]\n")
    write("needs/base.txt", "--no-index --find-links '../my wheels'\nnumpy\n")
    write("needs/limits.txt", "numpy<3\n")
    wheel("my wheels", "numpy")
    project(".")

    found = lines("needs/dev.txt")

    assert found[:3] == ["--no-index", "--find-links ./local/links-1", "numpy"]
    assert found[3].startswith("./local/0/")
    assert found[3].endswith("[test]")
    assert lines("needs/dev.txt", file="constraints.txt") == ["numpy<3"]


@pytest.mark.parametrize(
    ("line", "becomes"),
    [
        (r".\dist\a-1-py3-none-any.whl", "./local/0/a-1-py3-none-any.whl"),
        ("a[x] @ {url}/dist/a-1-py3-none-any.whl#sha256=ab", "a[x] @ ./local/0/a-1-py3-none-any.whl"),
        ("./app; os_name == 'posix'", "./local/0/app ; os_name == 'posix'"),
        ("-e git+ssh://git@host.invalid/a.git@v1#egg=a", "git+ssh://git@host.invalid/a.git@v1#egg=a"),
        ("-i https://${WHO}:${ON_NODE}@host.invalid/", "--index-url https://me:${ON_NODE}@host.invalid/"),
        ("app", "app"),
        ("reef_azbatch==0.1.0", None),
        ("-e git+https://host.invalid/r.git@1#egg=reef_azbatch", None),
    ],
)
def test_a_line_is_rewritten_for_the_node(line, becomes, monkeypatch):
    monkeypatch.setenv("WHO", "me")
    wheel("dist", "a")
    project("app")
    write("r.txt", line.replace("{url}", Path.cwd().as_uri()))

    assert lines("r.txt") == ([becomes] if becomes else [])


def test_a_folder_of_wheels_is_installed_whole_and_the_installer_chooses_among_versions():
    for name, version in ("a1", "b1", "b2"):
        wheel("wheels", name, version)

    assert lines("wheels") == ["--find-links ./local/links-0", "./local/links-0/a-1-py3-none-any.whl", "b"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("numpy=2.1", "neither a requirement nor a path"),
        ("numpy pandas", "neither a requirement nor a path"),
        ("a==1 https://me:hunter2@host.invalid/a?token=hunter2", "Line 2 of"),
        ("./absent", "no such file"),
        ("a @ file:///croot/a_1/work", "pip list --format=freeze"),
        ("-r r.txt", "includes this file"),
        ("-r", "needs a value"),
        ("--user", "do not support"),
        ("./empty", "no pyproject.toml"),
    ],
)
def test_a_senseless_line_is_named_without_its_password(line, words):
    os.mkdir("empty")
    write("r.txt", f"six\n{line}\n")

    with pytest.raises(SettingsError, match=words) as caught:
        lines("r.txt")

    assert "Line 2 of" in str(caught.value)
    assert "hunter2" not in str(caught.value)


def test_size_limits_name_the_culprit(monkeypatch):
    monkeypatch.setattr(local_files, "MAX_FOLDER_BYTES", 5000)
    monkeypatch.setattr(local_files, "MAX_ARCHIVE_BYTES", 100)
    write("app/data/big.csv", "x" * 5001)

    with pytest.raises(SettingsError, match="'data'"):
        lines(project("app"))
    with pytest.raises(SettingsError, match="docker_image"):
        lines(wheel(".", "a"))


@pytest.mark.parametrize(
    ("items", "words"),
    [(["absent"], "there is no"), (["my-tool.py"], "could not import"), (["a.py", "b/a.py"], "same name")],
)
def test_a_module_that_could_not_be_imported_is_refused(items, words):
    for name in ("my-tool.py", "a.py", "b/a.py"):
        write(name)

    with pytest.raises(SettingsError, match=words):
        local_files.module_members(items, Path("reef-results"))
