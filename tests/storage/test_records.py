import math

import pytest

from reef_azbatch import ReefError
from reef_azbatch.jobs.records import Cancel, Input, Manifest
from reef_azbatch.storage.records import decode, encode

NOT_UTF8 = "caf\udce9"
MANIFEST = Manifest(NOT_UTF8, [NOT_UTF8], {NOT_UTF8: NOT_UTF8}, {}, [Input("0", 1, NOT_UTF8, 0o644)], None)


@pytest.mark.parametrize("record", [MANIFEST, Cancel(math.inf), Cancel(1)])
def test_nested_records_odd_names_and_infinities_come_back(record):
    assert decode(type(record), encode(record), "it") == record


def test_a_field_of_a_later_version_is_ignored():
    assert decode(Cancel, b'{"format": 1, "grace": 2, "new": []}', "it") == Cancel(2)


@pytest.mark.parametrize("content", [b'{"format": 1, "grace": "2"}', b'{"format": 1}', b"[]", b"{"])
def test_a_wrong_type_or_a_missing_field_is_damage(content):
    with pytest.raises(ReefError, match="it is damaged"):
        decode(Cancel, content, "it")
