"""Blob storage's XML and headers."""

import re
import uuid
from collections.abc import Iterable, Mapping
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from reef_azbatch.emulator.blob.store import Blob, Container
from reef_azbatch.emulator.common.errors import ServiceError
from reef_azbatch.emulator.common.times import http_date, iso, now

CONTENT_HEADERS = (
    "Content-Type",
    "Content-Encoding",
    "Content-Language",
    "Content-Disposition",
    "Content-MD5",
    "Cache-Control",
)
METADATA_PREFIX = "x-ms-meta-"


def _add(parent: Element, children: Mapping[str, object]) -> Element:
    for tag, value in children.items():
        SubElement(parent, tag).text = str(value)
    return parent


def _serialise(root: Element) -> bytes:
    return b'<?xml version="1.0" encoding="utf-8"?>' + ElementTree.tostring(root, "unicode").encode()


def error(refusal: ServiceError) -> bytes:
    message = f"{refusal.message}\nRequestId:{uuid.uuid4()}\nTime:{iso(now())}"
    return _serialise(_add(Element("Error"), {"Code": refusal.code, "Message": message, **refusal.details}))


def metadata_in(headers: Mapping[str, str]) -> dict[str, str]:
    metadata = {
        name[len(METADATA_PREFIX) :]: value
        for name, value in headers.items()
        if name.lower().startswith(METADATA_PREFIX)
    }
    for name in metadata:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise ServiceError(400, "InvalidMetadata", f"The metadata name {name!r} is not an identifier.")
    return metadata


def properties_in(headers: Mapping[str, str]) -> dict[str, str]:
    given = {name: value for name in CONTENT_HEADERS if (value := headers.get(f"x-ms-blob-{name}"))}
    return {"Content-Type": "application/octet-stream", **given}


def resource_headers(resource: Blob | Container) -> dict[str, str]:
    return {
        **resource.version.headers(quoted=True),
        **{METADATA_PREFIX + name: value for name, value in resource.metadata.items()},
        "x-ms-lease-status": "unlocked",
        "x-ms-lease-state": "available",
    }


def blob_headers(blob: Blob) -> dict[str, str]:
    return {
        **resource_headers(blob),
        **blob.properties,
        "Accept-Ranges": "bytes",
        "x-ms-blob-type": blob.kind,
        **({"x-ms-blob-committed-block-count": str(blob.appends)} if blob.kind == "AppendBlob" else {}),
        "x-ms-creation-time": http_date(blob.created),
    }


def block_list(body: bytes) -> list[tuple[str, str]]:
    """Each block's source and id, in order."""
    try:
        return [(element.tag, element.text or "") for element in ElementTree.fromstring(body)]
    except ElementTree.ParseError:
        raise ServiceError(400, "InvalidXmlDocument", "The block list is not valid XML.") from None


def key_period(body: bytes) -> tuple[str, str]:
    """The start and expiry that a request for a user delegation key asks for."""
    try:
        info = ElementTree.fromstring(body)
    except ElementTree.ParseError:
        raise ServiceError(400, "InvalidXmlDocument", "The key information is not valid XML.") from None
    return info.findtext("Start", ""), info.findtext("Expiry", "")


def delegation_key(fields: Mapping[str, str]) -> bytes:
    return _serialise(_add(Element("UserDelegationKey"), fields))


def listing(
    attributes: dict[str, str],
    query: Mapping[str, str],
    entries: Iterable[tuple[str, Blob | Container | None]],
    next_marker: str,
) -> bytes:
    """A page of blobs, or of containers. An entry of None is a prefix that blobs share."""
    root = Element("EnumerationResults", attributes)
    echoed = ("Prefix", "Marker", "MaxResults", "Delimiter")
    _add(root, {tag: query[tag.lower()] for tag in echoed if tag.lower() in query})
    group = SubElement(root, "Blobs" if "ContainerName" in attributes else "Containers")
    for name, entry in entries:
        element = _add(SubElement(group, type(entry).__name__ if entry else "BlobPrefix"), {"Name": name})
        if entry is None:
            continue
        properties: dict[str, object] = {
            "Last-Modified": http_date(entry.version.modified),
            "Etag": entry.version.etag,
            "LeaseStatus": "unlocked",
            "LeaseState": "available",
        }
        if isinstance(entry, Blob):
            properties |= entry.properties
            properties |= {
                "Creation-Time": http_date(entry.created),
                "Content-Length": entry.size,
                "BlobType": entry.kind,
            }
        _add(SubElement(element, "Properties"), properties)
        if query.get("include"):
            _add(SubElement(element, "Metadata"), entry.metadata)
    return _serialise(_add(root, {"NextMarker": next_marker}))
