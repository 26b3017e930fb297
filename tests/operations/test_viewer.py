import re
import signal
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from types import SimpleNamespace
from urllib.parse import urlencode, urlsplit

import pytest

import panelrun
from panelrun.providers.formats import wire_format
from panelrun.providers.wire import Message, Settings
from panelrun.simulator.config import FaultRule
from panelrun.storage import log
from panelrun.viewer.site import sent_messages
from tests.lab import Lab, wait_for
from tests.operations.programs import fetch, program
from tests.providers import samples

MARKUP = '</pre><script>document.title = "ran"</script><img src="x.png"> {{ 7 * 7 }} 100% \' OR 1=1 --'
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]
PROTOCOL = "def step(dialogue):\n    return 'Are you sure?' if len(dialogue.replies) < 2 else None\n"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Models that echo: 128 calls in `ask`, of which 4 are flaky, and a dialogue of two turns on each usable one."""
    with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        lab = Lab(tmp_path_factory.mktemp("viewer"), stack)
        patch.setenv("XDG_STATE_HOME", str(lab.folder))
        simulator = lab.simulator(reply="echo", faults=(FaultRule("server_error", "flaky", first=1, per_body=True),))
        (lab.folder / "hooks.py").write_text(PROTOCOL)
        items = [{"id": MARKUP, "text": MARKUP}, {"id": "flaky", "text": "flaky"}]
        items += [{"id": f"i{number}", "text": f"Question {number}."} for number in range(30)]
        ask = {"items": items, "factors": {"tone": ["plain", "<b>warm</b>"]}, "parse": {"regex": "(?P<word>[a-z]+)"}}
        ask["prompt"] = {"system": "Be {{ tone }}.", "user": "{{ item.text }}"}
        doubt = {"from": "ask", "models": ["a"], "prompt": {"user": "Why {{ parent.word }}?"}}
        models = {name: {"endpoint": "lab", "id": name, "price": {"input": 1, "output": 2}} for name in "ab"}
        stages = {"ask": ask, "doubt": doubt | {"protocol": "hooks.py:step"}}
        study = lab.study(simulator, models=models, stages=stages, settings={"max_tokens": 99})
        assert panelrun.run(study, lab.out).finished
    return lab.out


@pytest.fixture(scope="module")
def url(run):
    with panelrun.browse(run) as viewer:
        yield viewer.url


@pytest.fixture(scope="module")
def browser():
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program("chromium"), args=QUIET)


def get(url, **headers):
    parts = urlsplit(url)
    with closing(HTTPConnection(parts.netloc)) as connection:
        connection.request("GET", f"{parts.path}?{parts.query}", headers=headers)
        response = connection.getresponse()
        return response.status, response.read().decode(), response.headers


def test_markup_in_a_reply_shows_as_text_and_nothing_else_is_fetched(browser, url):
    page, requests, complaints = browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.goto(url)
    page.fill("[name=q]", "<SCRIPT>")
    page.click("button")
    assert page.locator(".calls pre").all_inner_texts() == [MARKUP] * 4
    assert page.locator("mark").first.inner_text() == "<script>"
    assert page.locator("script, img").count() == 0
    page.locator(".calls a").first.click()
    assert page.inner_text("#reply pre") == page.locator("#prompt pre").last.inner_text() == MARKUP
    assert "unparseable" in page.inner_text("#parse")
    assert page.locator("script, img").count() == 0 and page.title() == "test · replies"
    assert complaints == [] and all(request.startswith(url) for request in requests)


def test_a_reader_gets_from_filters_to_every_attempt_and_on_to_the_dialogue_that_follows(browser, url):
    page = browser.new_page()
    page.goto(url)
    for column, level in {"model": "b", "tone": "<b>warm</b>", "status": "ok"}.items():
        page.select_option(f"[name='is.{column}']", level)
    page.click("button")
    assert page.inner_text("#counts b") == "1 call"
    page.click(".calls a")
    assert page.locator("#prompt pre").all_inner_texts() == ["Be <b>warm</b>.", "flaky"]
    assert page.inner_text("#parse dd") == "flaky"
    failed, counted = page.locator(".attempt h4").all_inner_texts()
    assert "HTTP 500" in failed and "COUNTED" not in failed and "HTTP 200" in counted and "COUNTED" in counted

    page.click("text=The calls in doubt")
    assert page.inner_text("#counts b") == "1 call"
    page.click(".calls a")
    assert page.locator("#prompt pre").all_inner_texts() == ["Why flaky?", "Why flaky?", "Are you sure?"]
    assert [title[:6] for title in page.locator("#attempts h3").all_inner_texts()] == ["Turn 1", "Turn 2"]
    page.click("text=The reply in ask")
    page.click("#row tr:has(th:text-is('word')) a")
    assert page.inner_text("#counts b") == "4 calls"
    page.click("text=Report")
    assert page.locator("#calls").is_visible()


def test_it_fits_a_phone_and_follows_dark_mode(browser, url):
    page = browser.new_page(viewport={"width": 360, "height": 700}, color_scheme="dark")
    for address in (url, url + "call?trial=0"):
        page.goto(address)
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(20, 23, 27)"


def test_pages_hold_each_call_once(url):
    pages = [re.findall(r"trial=(\d+)", fetch(f"{url}?page={number}")) for number in (1, 2, 3, 4)]
    assert list(map(len, pages)) == [50, 50, 28, 0] and len({trial for page in pages for trial in page}) == 128


def test_a_search_is_for_the_very_words_or_a_call_id(run, url):
    call_id = panelrun.show(run, stage="ask", limit=1, trust=True)[0].call_id
    for words, calls in {"%": 4, "' OR 1=1 --": 4, "_": 0, ".*": 0, "\0": 0, "QUESTION 1": 44, call_id[:12]: 1}.items():
        assert f"<b>{calls} call" in fetch(f"{url}?{urlencode({'q': words})}"), words


@pytest.mark.parametrize(
    "rest", ["?stage=nope", '?is.x"%3B=1', "?page=-1", "?page=" + "9" * 30, "call", "call?trial=999", "../run.json"]
)
def test_a_wrong_address_gets_a_message(url, rest):
    status, text, _ = get(url + rest)
    assert status in (400, 404) and 'class="caution"' in text


def test_a_page_needs_the_token_and_our_own_host_name_and_may_run_no_script(url):
    origin = url.rsplit("/", 2)[0]
    for refused in (get(origin + "/"), get(origin + "/style.css"), get(url[:-2] + "/"), get(url, Host="site.example")):
        assert refused[0] == 403 and "Question" not in refused[1]
    for address in (url, url + "report"):
        status, _, headers = get(address, Host="localhost:1")
        assert status == 200 and headers["Referrer-Policy"] == "no-referrer"
        assert "default-src 'none'" in headers["Content-Security-Policy"]
        assert "script" not in headers["Content-Security-Policy"]


def test_the_command_serves_a_stopped_run_until_ctrl_c_and_logs_the_look(lab):
    panelrun.run(lab.study(lab.simulator(), items=40), lab.out, max_usd=0.00045, allow_partial=True)
    viewer = lab.start("browse", lab.out)
    url = wait_for(lambda: re.search(r"http://127\.0\.0\.1\S+", viewer.output))[0]
    unsent = fetch(url + "?is.status=not_sent")
    assert "PARTIAL" in unsent and len(list(lab.out.glob("events/*partial_look*"))) == 1
    assert "not sent" in fetch(url + "call?" + re.search(r"trial=\d+", unsent)[0])
    viewer.signal(signal.SIGINT)
    assert viewer.wait() == 0


@pytest.mark.parametrize("block_bytes", [100, 3000])
def test_attempts_are_found_wherever_the_indexs_blocks_end(run, monkeypatch, block_bytes):
    whole = panelrun.show(run, stage="ask", limit=128, trust=True)
    assert sorted(len(call.attempts) for call in whole) == [1] * 124 + [2] * 4
    assert all(attempt.outcome.attempt == attempt.intent.attempt for call in whole for attempt in call.attempts)
    monkeypatch.setattr(log, "BLOCK_BYTES", block_bytes)
    assert panelrun.show(run, stage="ask", limit=128) == whole


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses", "anthropic", "gemini", "ollama"])
def test_the_prompt_is_read_back_from_every_wire_format(api):
    roles = ("system", "user", "assistant", "user")
    messages = [Message(role, f"text {number}\n") for number, role in enumerate(roles)]
    body = wire_format(samples.route(api)).encode(messages, Settings(max_tokens=9)).decode()
    shown = sent_messages(SimpleNamespace(outline=lambda _: body))
    assert [Message("assistant" if role == "model" else role, *parts) for role, parts in shown] == messages
