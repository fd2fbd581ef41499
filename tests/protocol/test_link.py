"""The edges of the resumable link."""

import pytest

from reef_azbatch.protocol.link import FRAME_TARGET_BYTES, RECEIPT_AFTER_MESSAGES, Link, ProtocolError
from reef_azbatch.protocol.shim_pb2 import Frame, Message, Output


def message(name, size=0):
    return Message(output=Output(process_id=name, data=bytes(size)))


def sender_of(names, size=0):
    link = Link()
    for name in names:
        link.send(message(name, size))
    return link


def names(messages):
    return "".join(message.output.process_id for message in messages)


def test_new_stream_repeats_only_what_did_not_arrive_ahead_of_what_was_queued():
    sender, receiver = sender_of("a"), Link()
    receiver.receive(sender.next_frame())
    sender.send(message("b"))
    sender.send(message("c"))
    sender.next_frame()
    sender.send(message("d"))

    sender.resume(Frame(received=receiver.received))

    frame = sender.next_frame()
    assert names(frame.messages) == names(receiver.receive(frame)) == "bcd"


def test_old_frame_that_overtakes_a_greeting_is_not_delivered_twice():
    sender, receiver = sender_of("ab"), Link()
    old = sender.next_frame()
    sender.resume(Frame(received=0))
    sender.send(message("c"))

    assert names(receiver.receive(old)) == "ab"
    assert names(receiver.receive(sender.next_frame())) == "c"
    assert names(receiver.receive(old)) == ""


def test_receipt_may_cover_messages_that_were_queued_again():
    sender = sender_of("ab")
    sender.next_frame()
    sender.resume(Frame(received=0))
    sender.receive(Frame(received=1))

    frame = sender.next_frame()
    assert (frame.first, names(frame.messages)) == (1, "b")


def test_stale_greeting_does_not_rewind_past_a_receipt():
    sender = sender_of("ab")
    sender.next_frame()
    sender.receive(Frame(received=2))
    sender.resume(Frame(received=1))

    assert not sender.has_frame
    assert sender.next_frame().first == 2


def test_gap_is_refused_and_changes_nothing():
    receiver = Link()

    with pytest.raises(ProtocolError, match=r"Expected message 0.*starts at 1"):
        receiver.receive(Frame(first=1, messages=[message("b")]))
    assert receiver.received == 0


@pytest.mark.parametrize("hear", [Link.receive, Link.resume])
def test_receipt_for_more_than_was_sent_is_refused(hear):
    sender = sender_of("a")

    with pytest.raises(ProtocolError, match="claims 2"):
        hear(sender, Frame(received=2))
    assert names(sender.unacknowledged().messages) == "a"


@pytest.mark.parametrize(("size", "first"), [(FRAME_TARGET_BYTES // 2, "ab"), (2 * FRAME_TARGET_BYTES, "a")])
def test_frame_stops_at_its_target_size_but_takes_any_one_message(size, first):
    sender = sender_of("abc", size)

    assert names(sender.next_frame().messages) == first
    assert sender.has_frame


def test_only_a_backlog_earns_a_bare_receipt():
    sender, receiver = sender_of("a" * (RECEIPT_AFTER_MESSAGES - 1)), Link()
    receiver.receive(sender.next_frame())
    assert not receiver.has_frame

    sender.send(message("b"))
    receiver.receive(sender.next_frame())
    assert receiver.has_frame

    sender.receive(receiver.next_frame())
    assert not receiver.has_frame
    assert names(sender.unacknowledged().messages) == ""


def test_farewell_delivers_the_rest_once():
    sender, receiver = sender_of("a"), Link()
    receiver.receive(sender.next_frame())
    sender.send(message("b"))
    sender.next_frame()
    sender.send(message("c"))

    assert names(receiver.receive(sender.unacknowledged())) == "bc"
