from pathlib import Path

import pytest

from reef_azbatch.integrations.parsl.files import Copy, DriverFiles


@pytest.mark.parametrize(
    ("sent", "first", "second", "result", "kept"),
    [
        (b"", b"a\n", b"b\n", b"a\nb\n", []),
        (b"top\n", b"top\na\n", b"top\nb\n", b"top\na\nb\n", []),
        (b"", b'{"a": 1}', b'{"b": 2}', b'{"b": 2}', [b'{"a": 1}']),
        (b"1", b"10\n", b"12\n", b"12\n", [b"10\n"]),
    ],
)
def test_two_containers_changes_are_joined_only_if_they_add_lines(sent, first, second, result, kept):
    Path("out").write_bytes(sent)
    files = DriverFiles()
    [copy] = [copy for copy in files.read((), {}, ["out"]) if copy.path == "out"]

    for container, data in enumerate((first, second)):
        files.deliver(Path.cwd(), [Copy("out", copy.mode, data, 1, str(container), copy.sent)], "runinfo")

    assert Path("out").read_bytes() == result
    assert [path.read_bytes() for path in Path().glob("runinfo/replaced/*/out")] == kept
