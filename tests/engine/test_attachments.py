"""Images and PDFs in a study, from its files to the provider and back."""

import base64
import hashlib
import io
import json
import random
import re

import duckdb
import pytest
from PIL import Image
from pypdf import PdfWriter

import panelrun
from panelrun.cli.show import call_lines
from panelrun.errors import InputError
from panelrun.planning.plan import check_study
from panelrun.providers.attachments import attachment_tokens
from panelrun.providers.wire import Attachment, Price, Route
from panelrun.study import limits
from panelrun.study.design import resolved_design
from panelrun.study.load import load_study, open_study
from tests.lab import PRICE, raw_records, request_body, served, stored_pieces
from tests.operations.programs import fetch


def image(seed=0, kind="PNG", size=(40, 30)):
    file = io.BytesIO()
    Image.frombytes("L", size, random.Random(seed).randbytes(size[0] * size[1])).save(file, kind)
    return file.getvalue()


def pdf(pages=2, password=None):
    writer, file = PdfWriter(), io.BytesIO()
    for _ in range(pages):
        writer.add_blank_page(200, 200)
    if password:
        writer.encrypt(password)
    writer.write(file)
    return file.getvalue()


def write_parquet(path, column, *values):
    rows = ", ".join(f"('i{at}', {column.format(f'${at + 1}::BLOB')})" for at in range(len(values)))
    duckdb.execute(f"COPY (FROM (VALUES {rows}) AS t(id, picture)) TO '{path}'", values)


def test_attachments_are_sent_as_they_are_stored_once_locked_and_shown(lab):
    provider = lab.simulator(log="digests")
    files = {"a.png": image(1, size=(400, 400)), "b.jpg": image(2, "JPEG"), "terms.pdf": pdf()}
    for name, content in files.items():
        (lab.folder / name).write_bytes(content)
    write_parquet(lab.folder / "hub.parquet", "{{bytes: {}, path: 'x'}}", embedded := image(3, "WEBP"))
    apis = {"gpt-4o": "openai-chat", "gpt-5": "openai-responses", "claude-x": "anthropic", "gemini-2.0": "gemini"}
    endpoints = {api: {"api": api, "base_url": provider.base_url(api)} for api in apis.values()}
    models = {
        name: {"endpoint": api, "id": name, "price": PRICE, "batch": "claude" in name} for name, api in apis.items()
    }
    items = [{"id": "a", "picture": "./a.png"}, {"id": "b", "picture": "b.jpg"}]
    user = [{"image": "{{ item.picture }}"}, "What is <b>this</b>?", {"pdf": "terms.pdf"}]
    stages = {
        "ask": {"items": items, "samples": 2, "prompt": {"user": user}},
        "hub": {"items": "hub.parquet", "models": ["gpt-4o"], "prompt": {"user": user[0]}},
    }
    study = lab.study(provider, endpoints=endpoints, models=models, stages=stages)
    panelrun.register(study)
    assert panelrun.run(study, lab.out).progress.totals == {"ok": 17}

    pieces = stored_pieces(lab.out)
    assert sorted(base64.b64decode(text) for _, text in pieces) == sorted([*files.values(), embedded])
    intents = [record for record in raw_records(lab.out) if record["kind"] == "intent"]
    live = {hashlib.sha256(request_body(each, dict(pieces))).hexdigest() for each in intents if "batch" not in each}
    assert any("batch" in each for each in intents)
    assert live <= set(served(provider))
    assert max(each["reserved"] for each in intents) < len(files["a.png"]) * 1000 / 4, "the worst case went by bytes"
    assert panelrun.verify(lab.out).requests == 17
    assert [row["picture"] for row in lab.rows("hub")] == [f"sha256:{hashlib.sha256(embedded).hexdigest()}"]

    (shown,) = panelrun.show(lab.out, item="a", limit=1)
    encoded, label = base64.b64encode(files["a.png"]).decode(), hashlib.sha256(files["a.png"]).hexdigest()[:12]
    assert encoded in shown.request
    assert label in (printed := "\n".join(call_lines(shown)))
    assert len(printed) < 5000
    with panelrun.browse(lab.out) as viewer:
        for trial in range(0, 8, 2):
            page = fetch(f"{viewer.url}call?stage=ask&trial={trial}")
            assert re.findall(r'<img src="(.*?)"', page) == [f"data:image/png;base64,{encoded}"]
            assert page.index("<img") < page.index("What is &lt;b&gt;this") < page.index("[application/pdf")

    (lab.folder / "b.jpg").write_bytes(image(4, "JPEG"))
    with pytest.raises(InputError, match=r"stages\.ask\.attachments\.b\.jpg"):
        panelrun.run(study, lab.folder / "other")


@pytest.mark.slow
def test_an_amendment_copies_only_the_images_that_changed(lab):
    provider, user = lab.simulator(), [{"image": "{{ item.id }}.png"}]
    stages = {"ask": {"items": [{"id": "a"}, {"id": "b"}], "prompt": {"user": user}}}
    model = {"endpoint": "lab", "id": "gpt-4o", "price": PRICE}
    study = lab.study(provider, models={"m": model}, stages=stages)
    (lab.folder / "a.png").write_bytes(image(0, size=(200, 200)))
    for seed in 1, 2, 3:
        (lab.folder / "b.png").write_bytes(image(seed, size=(200, 200)))
        if seed == 1:
            panelrun.register(study)
        else:
            panelrun.amend(study, trigger="Blurred", change="A new b", rationale="Sharper", verification="Looked")
        assert panelrun.run(study, lab.out).finished
    assert sorted(path.name for path in lab.out.glob("designs/*/files/*")) == ["a.png", *["b.png"] * 3]
    assert provider.ledger().requests == 4 and panelrun.verify(lab.out).designs == 3


def checked(folder, picture, *, part="image", model="gpt-4o", api="openai-chat", own=None, **stage):
    study = {
        "format": 1,
        "name": "test",
        "budget": {"max_usd": 1},
        "endpoints": {"lab": {"api": api, "base_url": "http://127.0.0.1:1"}},
        "models": {"small": {"endpoint": "lab", "id": model, "price": PRICE, **(own or {})}},
        "settings": {"max_tokens": 8},
        "stages": {
            "ask": {
                "items": [{"id": "a", "picture": "good.png"}, {"id": "b", "picture": picture}],
                "prompt": {"user": [{part: "{{ item.picture }}"}, "What is this?"]},
                **stage,
            }
        },
    }
    (folder / "study.yaml").write_text(json.dumps(study))
    return check_study(load_study(folder / "study.yaml"))


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "study"
    folder.mkdir()
    files = {"good.png": image(), "other.png": image(1), "../outside.png": image(), "paper.pdf": pdf()}
    files |= {"text.png": b"<svg/>", "cut.png": image()[:200], "wide.png": image(size=(8001, 1))}
    for name, content in {**files, "locked.pdf": pdf(password="x"), "cut.pdf": pdf()[:100]}.items():
        (folder / name).write_bytes(content)
    (folder / "link.png").symlink_to(tmp_path / "outside.png")
    (folder / "up").symlink_to(tmp_path)
    (folder / "loop.png").symlink_to("loop.png")
    with (folder / "huge.png").open("wb") as file:
        file.truncate(limits.ATTACHMENT_BYTES + 1)
    return folder


@pytest.mark.parametrize(
    ("picture", "options", "complaint"),
    [
        ("god.png", {}, "entry 2: there is no file god.png .* did you mean 'good.png'"),
        *((name, {}, "a file inside it") for name in ("../outside.png", "link.png", "up/outside.png", "/good.png")),
        ("loop.png", {}, "loop.png"),
        ("https://127.0.0.1:1/a.png", {}, "is a URL, and none is fetched"),
        ("text.png", {}, "text.png is not a PNG, JPEG, WebP or PDF"),
        ("study.yaml", {}, "study.yaml is not a PNG"),
        ("cut.png", {}, "cut.png cannot be read as image/png"),
        ("locked.pdf", {}, "it is encrypted"),
        ("cut.pdf", {}, "cut.pdf cannot be read as application/pdf"),
        ("huge.png", {}, "larger than the limit of 20,000,000 bytes"),
        ("paper.pdf", {}, "paper.pdf is application/pdf"),
        ("", {}, "'picture' is empty"),
        ("wide.png", {"model": "claude-sonnet-5", "api": "anthropic"}, "wide.png.*8,000 pixels on a side"),
        ("good.png", {"model": "o3-mini"}, "o3-mini reads only text"),
        ("good.png", {"model": "mystery"}, "models.small: .*give the model a `max_image_tokens`"),
        ("paper.pdf", {"part": "pdf", "api": "ollama"}, "cannot take application/pdf"),
        ("good.png", {"part": "picture"}, "picture"),
    ],
)
def test_plan_refuses_an_attachment_that_cannot_be_sent(folder, picture, options, complaint):
    with pytest.raises(InputError, match=complaint):
        checked(folder, picture, **options)


def test_only_planned_calls_need_their_files_and_nothing_else_joins_the_study(folder):
    study = checked(folder, "study.yaml", where="item_id = 'a'").study
    assert list(study.files) == ["good.png"]
    assert resolved_design(open_study(study.source, study.files)) == resolved_design(study)


def test_factors_shuffles_and_examples_choose_among_locked_files(folder):
    items = [{"id": name, "first": "good", "second": "other", "text": name} for name in "ab"]
    shown = {"role": "user", "content": [{"image": "{% if look == 'yes' %}{{ item.first }}.png{% endif %}"}, "Well?"]}
    example = {"role": "user", "content": {"image": "{{ item.text }}.png"}}
    made = checked(
        folder,
        "",
        items=items,
        samples=8,
        factors={"look": ["yes", "no"]},
        shuffle={"columns": ["first", "second"], "examples": False},
        examples={"items": [{"id": "e", "text": "wide"}], "count": 1},
        prompt={"messages": [{"each_example": [example, {"role": "assistant", "content": "A line."}]}, shown]},
    )
    assert sorted(resolved_design(made.study)["stages"]["ask"]["attachments"]) == ["good.png", "other.png", "wide.png"]
    stage = made.study.stages["ask"]
    prompts = [stage.render("small", at, stage.shown(items[0], "small", at)) for at in (0, 1)]
    assert [[len(message.attachments) for message in prompt] for prompt in prompts] == [[1, 0, 1], [1, 0, 0]]


def test_a_reply_cannot_name_a_file(folder):
    study = json.loads(checked(folder, "good.png").study.source)
    study["stages"]["judge"] = {"from": "ask", "prompt": {"user": {"image": "{{ parent.text }}"}}}
    with pytest.raises(InputError, match="not `parent`"):
        open_study(json.dumps(study).encode(), {})


@pytest.mark.parametrize(
    ("column", "name"),
    [("{}", "item.picture"), ("[{{path: 'x', bytes: {}}}]", "(item.picture | fromjson)[0]")],
)
def test_a_parquet_column_gives_its_bytes(folder, column, name):
    write_parquet(folder / "items.parquet", column, *(contents := [image(1), image(2, "JPEG")]))
    study = checked(folder, "", items="items.parquet", prompt={"user": {"image": f"{{{{ {name} }}}}"}}).study
    stage = study.stages["ask"]
    sent = [stage.render("small", 0, stage.bank.row(row))[0].attachments[0] for row in (0, 1)]
    assert [base64.b64decode(study.attachments.base64(each)) for each in sent] == contents


def test_bytes_that_are_text_stay_text_and_so_does_an_image_under_a_format_1_lock(folder):
    write_parquet(folder / "items.parquet", "{}", "café".encode())
    assert (
        checked(folder, "", items="items.parquet", prompt={"user": "x"}).study.stages["ask"].bank.row(0)["picture"]
        == "café"
    )
    write_parquet(folder / "items.parquet", "{}", image())
    assert load_study(folder / "study.yaml", migrated=True).stages["ask"].bank.row(0)["picture"].startswith(r"\x89PNG")


def test_plan_counts_an_image_by_its_rule_or_its_declared_bound(folder):
    (known,) = checked(folder, "other.png").plan.forecasts
    assert 255 * 2 < known.input_tokens < 300 * 2
    low, high = (checked(folder, "good.png", model="x", own={"max_image_tokens": n}).plan for n in (1000, 3000))
    assert high.worst_usd - low.worst_usd == pytest.approx(2 * 2000 / 1e6)
    assert checked(folder, "good.png", model="x", own={"price": {"input": 0, "output": 0}}).plan.worst_usd == 0


@pytest.mark.parametrize(
    ("model", "width", "height", "tokens"),
    [  # the vendors' own worked examples
        ("gpt-4o", 1024, 1024, 765),
        ("openai/gpt-4o-2024-08-06", 2048, 4096, 1105),
        ("gpt-4o-mini", 1024, 1024, 25_501),
        ("gpt-4.1-mini", 1024, 1024, 1659),
        ("gpt-5.4", 2048, 2048, 3000),
        ("gpt-6-astra", 1024, 1024, 1229),
        ("gpt-5.6-sol", 4000, 3000, 14_100),
        ("claude-haiku-4-5", 1000, 1000, 1296),
        ("claude-sonnet-4-20250514", 4000, 4000, 1568),
        ("us.anthropic.claude-opus-4-7", 4000, 4000, 4784),
        ("gemini-2.5-flash", 384, 384, 258),
        ("gemini-2.5-flash", 960, 540, 6 * 258),
        ("gemini-3.5-flash", 4000, 3000, 1120),
    ],
)
def test_an_image_counts_as_its_vendor_says_and_never_above_its_bound(model, width, height, tokens):
    route = Route(model="m", model_id=model, endpoint="e", api="openai-chat", base_url="", price=Price(1, 1))
    counted = attachment_tokens(route, [Attachment("image/png", "", 10**6, width, height)])
    assert counted.usual == tokens < counted.most
    page, pages = (attachment_tokens(route, [Attachment("application/pdf", "", 10, pages=n)]) for n in (1, 10))
    assert pages.most == 10 * page.most > 10 * (3000 + page.usual - 750)
