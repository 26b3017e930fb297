"""Other tools' results as records, one for each reply: OpenAI's batch output and Inspect's logs."""

import codecs
import io
import json
import sys
import zlib
from collections.abc import Iterator
from typing import Any

import msgspec

from panelrun.errors import InputError
from panelrun.providers.formats import wire_format
from panelrun.providers.lenient_json import dig
from panelrun.providers.wire import Api, Price, RawPayload, Reply, Route
from panelrun.study.readers.compressed import Room
from panelrun.study.readers.packed import Packer, check_size

_Records = Iterator[tuple[int, tuple[tuple[str, str], ...]]]
_STOPS = {"stop": "complete", "max_tokens": "truncated", "model_length": "truncated", "content_filter": "refused"}


def _record(logprobs: Any, **values: Any) -> tuple[tuple[str, str], ...]:
    values |= {"logprobs": logprobs} if logprobs else {}
    return tuple(
        (name, "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
        for name, value in values.items()
    )


def batch_records(data: bytes, packer: Packer) -> _Records:
    """An output or error file. Each body is read as that of a live call would be."""
    for number, line in enumerate(data.removeprefix(codecs.BOM_UTF8).splitlines(), 1):
        if not line.strip():
            continue
        try:
            fields = json.loads(line)
        except (ValueError, RecursionError):
            raise packer.fail(number, "not valid JSON; each line is one object") from None
        if not isinstance(dig(fields, "custom_id"), str) or not fields.keys() & {"response", "error"}:
            raise packer.fail(number, "not a result of an OpenAI batch, which has `custom_id` and `response`")
        status, body = dig(fields, "response", "status_code"), dig(fields, "response", "body")
        if fields.get("response") and type(status) is not int:
            raise packer.fail(number, "`status_code` must be a whole number; import the file as it was downloaded")
        choices = dig(body, "choices")
        for one in [{**body, "choices": [each]} for each in choices] if choices and type(choices) is list else [body]:
            reply = _batch_reply(status, one)
            finish = "failed" if reply is None or reply.finish == "other" or reply.invalid_unicode else reply.finish
            text = reply.text if reply else ""
            name, model = fields["custom_id"], dig(body, "model")
            yield number, _record(_logprobs(reply), item_id=name, model=model, text=text, finish_reason=finish)


def _batch_reply(status: int | None, body: Any) -> Reply | None:
    if status is None or not isinstance(body, dict):
        return None
    api: Api = "openai-responses" if "output" in body else "openai-chat"
    route = Route(model="", model_id="", endpoint="", api=api, dialect="openai", base_url="", price=Price(0, 0))
    answer = wire_format(route).decode(RawPayload(status, {}, json.dumps(body).encode()))
    return answer if isinstance(answer, Reply) else None


def _logprobs(reply: Reply | None) -> list[dict[str, Any]]:
    return [
        {
            "token": each.token,
            "logprob": each.logprob,
            "top_logprobs": [{"token": t, "logprob": p} for t, p in each.top],
        }
        for each in (reply.logprobs if reply else None) or ()
    ]


class _Part(msgspec.Struct):
    type: str
    text: str = ""
    refusal: bool | None = None


class _Message(msgspec.Struct):
    content: str | list[_Part]


class _Choice(msgspec.Struct):
    message: _Message
    stop_reason: str = "unknown"
    logprobs: Any = None


class _Output(msgspec.Struct):
    choices: list[_Choice] = []
    error: str | None = None


class _Sample(msgspec.Struct):
    id: int | str
    epoch: int
    input: Any = None
    choices: list[str] | None = None
    target: Any = None
    output: _Output = msgspec.field(default_factory=_Output)
    scores: dict[str, dict[str, Any]] | None = None
    metadata: dict[str, Any] | None = None
    error: Any = None
    invalidation: Any = None
    limit: dict[str, Any] | None = None


class _Dataset(msgspec.Struct):
    sample_ids: list[int | str] | None = None


class _Config(msgspec.Struct):
    epochs: int | None = None


class _Eval(msgspec.Struct):
    task: str
    model: str
    dataset: _Dataset = msgspec.field(default_factory=_Dataset)
    config: _Config = msgspec.field(default_factory=_Config)


class _Log(msgspec.Struct):
    eval: _Eval
    samples: list[_Sample] | None = None


def inspect_records(data: bytes, packer: Packer, room: Room) -> _Records:
    """One record for each sample and epoch that was planned. One that the log lacks is a failed reply."""
    try:
        log = _zipped_log(data, packer.name, room) if data.startswith(b"PK") else _decoded(data, _Log)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{packer.name} is not an Inspect log ({str(error)[:200]})") from None
    if not log.samples:
        raise InputError(f"{packer.name} holds no samples")
    samples = {(sample.id, sample.epoch): sample for sample in log.samples}
    planned, epochs = log.eval.dataset.sample_ids or (), log.eval.config.epochs or 1
    check_size(packer.name, len(planned) * epochs, 1)
    for name in planned:
        for epoch in range(1, epochs + 1):
            samples.setdefault((name, epoch), _Sample(name, epoch))
    # A reply that is lacking still has its item's columns, if another epoch shows them.
    items = {sample.id: sample for sample in log.samples}
    for number, (name, epoch) in enumerate(sorted(samples, key=lambda key: (isinstance(key[0], str), key)), 1):
        sample = samples[name, epoch]
        item = sample if sample.input is not None else items.get(name, sample)
        text, finish = _outcome(sample)
        yield (
            number,
            _record(
                sample.output.choices[0].logprobs if sample.output.choices else None,
                item_id=name,
                model=log.eval.model,
                sample=epoch,
                text=text,
                finish_reason=finish,
                task=log.eval.task,
                input=item.input,
                choices=item.choices,
                target=item.target,
                metadata=item.metadata or None,
                scores={scorer: score.get("value") for scorer, score in (sample.scores or {}).items()} or None,
            ),
        )


def _decoded(data: bytes, kind: Any) -> Any:
    return msgspec.convert(json.loads(data), kind)  # Inspect writes NaN, which msgspec's own decoder refuses


def _zipped_log(data: bytes, name: str, room: Room) -> _Log:
    if sys.version_info >= (3, 14):
        import zipfile

        from compression.zstd import ZstdError
    else:
        from backports.zstd import ZstdError, zipfile

    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = {member.filename: member for member in archive.infolist()}  # of a repeated name, the last counts
            room.use(sum(member.file_size for member in members.values()))
            log: _Log = _decoded(
                archive.read("header.json" if "header.json" in members else "_journal/start.json"), _Log
            )
            log.samples = [
                _decoded(archive.read(member), _Sample)
                for inside, member in members.items()
                if inside.startswith("samples/") and inside.endswith(".json")
            ]
            return log
    except (zipfile.BadZipFile, KeyError, EOFError, NotImplementedError, zlib.error, ZstdError) as error:
        raise InputError(f"{name} is not an Inspect log ({error})") from None


def _outcome(sample: _Sample) -> tuple[str, str]:
    """The last output's text, without its reasoning, and how it ended."""
    choice = sample.output.choices[0] if sample.output.choices else None
    content = choice.message.content if choice else ""
    parts = [_Part("text", content)] if isinstance(content, str) else [part for part in content if part.type == "text"]
    text = "\n".join(part.text for part in parts)
    finish = _STOPS.get(choice.stop_reason, "failed") if choice else "failed"
    if sample.error or sample.invalidation or dig(sample.limit, "type") == "operator":
        return text, "failed"
    if finish == "refused" or any(part.refusal for part in parts):
        return text, "refused"
    if sample.limit and choice:
        return text, "truncated"
    return text, "failed" if sample.output.error and finish == "complete" else finish
