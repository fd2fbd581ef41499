"""Shows what calls print, a whole line at a time, wherever the driver's own prints go."""

import codecs
import sys

from reef_azbatch.driver.output import Output

LONGEST_HELD_CHARACTERS = 1 << 16


class Printer:
    def __init__(self) -> None:
        self._decoders = {
            name: codecs.getincrementaldecoder("utf-8")("replace") for name in ("stdout", "stderr")
        }
        self._held = {"stdout": "", "stderr": ""}

    def __call__(self, output: Output) -> None:
        text = self._held[output.stream] + self._decoders[output.stream].decode(output.data)
        # A carriage return ends a line too, so that progress bars move.
        end = (
            len(text) if len(text) > LONGEST_HELD_CHARACTERS else max(text.rfind("\n"), text.rfind("\r")) + 1
        )
        self._held[output.stream] = text[end:]
        _write(output.stream, text[:end])

    def flush(self) -> None:
        for name, text in self._held.items():
            _write(name, text)


def _write(name: str, text: str) -> None:
    if text and (stream := getattr(sys, name)):
        stream.write(text)
        stream.flush()
