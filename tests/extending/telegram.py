"""A wire format, as one module. The test copies it to providers/."""

from msgspec import Struct

from panelrun.providers.cost import checked_usage
from panelrun.providers.formats import JsonFormat
from panelrun.providers.lenient_json import ShapeReader
from panelrun.providers.spellings import Spelling
from panelrun.providers.wire import Reply


class _Answer(Struct):
    words: str = ""
    declined: bool = False
    heard: int | None = None
    said: int | None = None


class Telegram(JsonFormat[_Answer]):
    reader = ShapeReader(_Answer)
    spelling = Spelling(max_tokens="limits.words")

    def path(self):
        return "/telegrams"

    def conversation(self, messages):
        return {"to": self.route.model_id, "lines": [message.content for message in messages]}

    def read(self, body, payload):
        return Reply("refused" if body.declined else "complete", body.words, usage=checked_usage(body.heard, body.said))
