"""The cache plan, judged by the simulator's ledger. Time is made up, and all else is as in a run."""

import json

import pytest
from msgspec.structs import replace
from scipy.stats import mannwhitneyu

from benchmarks.cached_studies import JOBS, MODEL, OUTPUT_TOKENS, PRICE, documents, rubric, texts, unshared, write_job
from panelrun.simulator.config import Cache, FaultRule
from tests.caching.played import Played

RUBRIC, OTHER_RUBRIC, *DOCUMENTS = texts(14, 1500)
ANSWERS = [{"text": text} for text in texts(40, 60)]
GPT = {"endpoint": "lab", "id": "gpt-5.6", "price": {"input": PRICE.input, "output": PRICE.output}}


def play(folder, job, endpoint=(), stage=None, study=(), **options):
    path = write_job(folder, job, dict(endpoint), stage, **dict(study))
    return Played(path, **{"price": PRICE, "output_tokens": OUTPUT_TOKENS, **options})


def stages(folder, endpoint=(), study=(), options=(), **declared):
    for stage in (each for each in declared.values() if "items" in each):
        stage["items"] = [{"id": f"i{at}", **row} for at, row in enumerate(stage["items"])]
    return play(folder, rubric(1), endpoint, study={"stages": declared, **dict(study)}, **dict(options))


def least(job, played):
    return job.least_usd(played.ledger.input_tokens, played.ledger.output_tokens)


def read_share(played):
    return played.ledger.cached_tokens / played.ledger.input_tokens


def blocks(content):
    return [content] if isinstance(content, str) else [block["text"] for block in content]


@pytest.mark.parametrize("name", JOBS)
def test_the_bill_is_the_least_possible_also_over_ten_lives_of_the_cache(tmp_path, name):
    job = JOBS[name]()
    off = play(tmp_path, job, {"cache": False})
    on = play(tmp_path, job, cache=Cache(life=off.seconds / 10))
    assert on.usd <= 1.02 * least(job, on) and on.seconds <= 1.1 * off.seconds
    assert on.ledger.peak_concurrency and not any(b"cache" in body for *_, body in off.sent)

    def asked(played):
        turns = [[body.get("system", ""), body["messages"][0]["content"]] for body in played.bodies]
        return {
            call.id: ["".join(blocks(each)) for each in own]
            for (_, call, _), own in zip(played.sent, turns, strict=True)
        }

    assert asked(on) == asked(off) and len(on.sent) == job.calls
    if name == "unshared":
        assert [body for *_, body in on.sent] == [body for *_, body in off.sent]


@pytest.mark.slow
def test_a_limit_that_the_study_does_not_declare_and_uneven_replies_lose_little(tmp_path):
    job, options = documents(80), {"at_once": 20, "latency": 1, "jitter": 2}
    off = play(tmp_path, job, {"limits": {}, "cache": False}, **options)
    on = play(tmp_path, job, {"limits": {}}, cache=Cache(life=off.seconds / 10), **options)
    assert on.usd <= 1.05 * least(job, on) and on.seconds <= 1.1 * off.seconds


@pytest.mark.parametrize("api", ["openai-chat", pytest.param("openai-responses", marks=pytest.mark.slow)])
def test_openai_writes_only_what_will_be_read(tmp_path, api):
    options = {"endpoint": {"preset": "openai", "api": api}, "study": {"models": {"judge": GPT}}}
    for job in rubric(30), documents(10), unshared(10):
        played = play(tmp_path, job, **options)
        assert played.usd <= 1.01 * least(job, played)
        assert len({body.get("prompt_cache_key") for body in played.bodies}) == max(job.entries, 1)
    options["endpoint"]["cache"] = False
    assert play(tmp_path, job, **options).ledger.cache_write_tokens == played.ledger.input_tokens


@pytest.mark.parametrize(
    ("preset", "model", "fields"),
    [
        ("gemini", "gemini-2.5-pro", set()),
        ("deepseek", "deepseek-chat", set()),
        ("openai", "gpt-4.1", {"prompt_cache_key"}),
        ("openrouter", "anthropic/claude-sonnet-4.6", {"cache_control", "session_id"}),
    ],
)
def test_other_vendors_read_their_caches_and_get_only_their_own_fields(tmp_path, preset, model, fields):
    declared = GPT | {"id": model, "price": GPT["price"] | {"cache_read": 0.3}}
    played = play(tmp_path, documents(10), {"preset": preset}, study={"models": {"judge": declared}})
    assert read_share(played) > 0.87
    names = ("cache_control", "session_id", "prompt_cache_key", "prompt_cache_options", "prompt_cache_breakpoint")
    assert {name for name in names for *_, body in played.sent if name.encode() in body} == fields


def test_every_condition_is_split_alike_and_none_goes_first(tmp_path):
    """The brief rubric is too short to be kept, and the first leader is slow."""
    levels = {"long": {"text": RUBRIC}, "other": {"text": OTHER_RUBRIC}, "brief": {"text": "Be fair."}}
    ask = {"items": ANSWERS, "factors": {"rubric": levels}, "prompt": {"user": "{{ rubric.text }}\n\n{{ item.text }}"}}
    played = stages(tmp_path, ask=ask, options={"spoil": lambda number, _, answer: number == 1 and (9, answer)})
    assert played.ledger.cache_write_tokens < 3100 and read_share(played) > 0.85
    times = {level["text"] + "\n\n": [] for level in levels.values()}
    for (at, *_), body in zip(played.sent, played.bodies, strict=True):
        first, answer = blocks(body["messages"][0]["content"])
        assert {"text": answer} in ANSWERS
        times[first].append(at)
    assert all(mannwhitneyu(times["Be fair.\n\n"], each).pvalue > 0.01 for each in times.values())


@pytest.mark.slow
def test_a_condition_that_shares_a_prefix_goes_no_sooner_or_later_than_one_that_does_not(tmp_path):
    def mean_places(rows, stage=None):
        played = play(tmp_path, unshared(1)._replace(rows=[{"text": text} for text in rows]), stage=stage)
        assert read_share(played) > 0.6
        places = {True: [], False: []}
        for place, (*_, body) in enumerate(played.sent):
            places[len(body) > 3000].append(place / len(played.sent))
        return [sum(each) / len(each) for each in places.values()]

    long = texts(150, 1100)
    questions = [f"{each} {n}?" for at, text in enumerate(long) for each in (text, at) for n in range(8)]
    assert mean_places(questions) == pytest.approx([0.5, 0.5], abs=0.05)
    prompt = {"user": "{% if context == 'given' %}{{ item.text }}{% endif %} Well?"}
    stage = {"samples": 3, "factors": {"context": ["given", "none"]}, "prompt": prompt}
    assert mean_places(long[:40], stage) == pytest.approx([0.5, 0.5], abs=0.03)


def test_nested_prefixes_are_each_written_once(tmp_path):
    """A rubric, then a document in the same cell as its question, then a long level with two samples."""
    items = [{"text": f"{document} Question {number}?"} for document in DOCUMENTS for number in range(3)]
    levels = {name: {"text": f"{name}: {text}"} for name, text in zip("ab", texts(2, 200), strict=True)}
    prompt = {"system": RUBRIC, "user": "{% if item.text %}{{ item.text }}{% endif %}\n{{ style.text }}"}
    played = stages(tmp_path, ask={"items": items, "factors": {"style": levels}, "samples": 2, "prompt": prompt})
    assert played.ledger.cache_write_tokens == pytest.approx(13 * 1500 + 72 * 200, rel=0.03)
    assert played.ledger.cached_tokens + played.ledger.cache_write_tokens == played.ledger.input_tokens
    rows = [call.trial // 4 // 3 for _, call, _ in played.sent]
    assert list(dict.fromkeys(rows)) != sorted(set(rows))


def test_few_shot_turns_and_shuffled_options(tmp_path):
    shots = [
        {"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, texts(4, 400), strict=True)
    ]
    played = stages(
        tmp_path,
        ask={"items": ANSWERS, "prompt": {"messages": [*shots, {"role": "user", "content": "{{ item.text }}"}]}},
    )
    assert played.ledger.cached_tokens == pytest.approx(39 * 1612, rel=0.01)
    items = [{"text": text, **{name: name * 900 for name in "abcd"}} for text in DOCUMENTS]
    prompt = {"user": "{{ item.text }}\n" + "".join(f"{name.upper()}. {{{{ item.{name} }}}}\n" for name in "abcd")}
    played = stages(tmp_path, ask={"items": items, "samples": 4, "shuffle": {"columns": [*"abcd"]}, "prompt": prompt})
    assert played.ledger.cached_tokens >= 12 * 3 * 1500 and played.ledger.cache_write_tokens < 12 * 1800


def test_a_parents_reply_is_written_once_for_all_its_judges(tmp_path):
    write = {"items": ANSWERS[:20], "prompt": {"user": "{{ item.text }}"}}
    options = {"reply": "counter", "pad_to": 6000}

    def judge(question):
        return {"from": "write", "prompt": {"user": f"Read this.\n{{{{ parent.text }}}}\nIs it {question}?"}}

    by_factor = {"rate": judge("{{ quality }}") | {"factors": {"quality": ["clear", "true", "kind"]}}}
    for judges in by_factor, {name: judge(name) for name in ("clear", "true_", "kind")}:
        ledger = stages(tmp_path, options=options, write=write, **judges).ledger
        assert (ledger.cache_write_tokens, ledger.cached_tokens) == pytest.approx((20 * 1500, 40 * 1500), rel=0.01)
    played = stages(tmp_path, options=options, write=write, rate=judge("clear"))
    assert not any(b"cache" in body for *_, body in played.sent)
    write["parse"] = {"regex": r"(?P<number>\d+)\.+", "types": {"number": "int"}}
    with_rubric = {"from": "write", "prompt": {"user": RUBRIC + "\n{{ parent.number + 1 }} {{ parent.text }}"}}
    ledger = stages(tmp_path, options=options, write=write, rate=with_rubric).ledger
    assert (ledger.cache_write_tokens, ledger.cached_tokens) == pytest.approx((1500, 19 * 1500), rel=0.01)


def test_imported_replies_are_judged_in_a_random_order_by_question(tmp_path):
    rows = [
        {"item_id": at, "question": text, "model": model, "text": f"{model} says {at}"}
        for model in "abc"
        for at, text in enumerate(DOCUMENTS)
    ]
    (tmp_path / "replies.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    rate = {"from": "given", "prompt": {"user": "{{ item.question }}\n{{ parent.text }}"}}
    played = stages(tmp_path, given={"import": {"file": "replies.jsonl"}}, rate=rate)
    assert read_share(played) > 0.65
    assert len({call.trial // 12 for _, call, _ in played.sent[:8]}) > 1


@pytest.mark.parametrize(("endpoint", "model"), [({}, MODEL), ({"preset": "openai"}, GPT["id"])])
def test_a_dialogue_reads_its_earlier_turns_and_does_not_write_its_last(tmp_path, endpoint, model):
    (tmp_path / "steps.py").write_text("def step(dialogue):\n    return 'Go on.' if dialogue.turns < 4 else None\n")
    ask = {"items": [{"text": text} for text in DOCUMENTS], "prompt": {"user": "{{ item.text }}"}}
    study = {"models": {"judge": GPT | {"id": model}}}
    played = stages(tmp_path, endpoint, study, {"pad_to": 800}, ask=ask | {"protocol": "steps.py:step", "max_turns": 4})
    assert played.ledger.cache_write_tokens == pytest.approx(12 * 1900, rel=0.02)
    assert played.ledger.cached_tokens == pytest.approx(12 * (1500 + 1700 + 1900), rel=0.02)


@pytest.mark.parametrize("fault", ["server_error", "bad_request", "rate_limited", "slow"])
def test_a_leader_that_fails_or_hangs_strands_nobody(tmp_path, fault):
    if fault == "slow":
        options = {
            "spoil": lambda number, _, answer: number == 1 and (500, answer),
            "faults": (FaultRule("refused", first=1, delay=500),),
        }
    else:
        options = {"faults": (FaultRule(fault, first=1),)}
    played = play(tmp_path, job := rubric(60), tick=1, **options)
    assert len(played.entries) == job.calls and played.sent[-1][0] < 70
    assert played.ledger.cache_write_tokens < 3 * 2510


def test_replies_that_outlast_the_cache_are_not_waited_for(tmp_path):
    played = play(tmp_path, rubric(200), latency=400, tick=4)
    assert played.seconds < 400 * 6 + 80 * 5


def test_a_resumed_run_writes_nothing_that_no_call_is_left_to_read(tmp_path):
    job = documents(10)
    first = play(tmp_path, job)
    # Of each document's twelve calls, as many are left as its number.
    second = play(tmp_path, job, earlier=[e for e in first.entries if e.reading.trial % 12 >= e.reading.trial // 12])
    assert len(second.sent) == 45 and second.ledger.cache_write_tokens == pytest.approx(8 * 3000, rel=0.01)
    assert {len(body["messages"][0]["content"]) for body in second.bodies} == {2}


@pytest.mark.parametrize(("slots", "most_misses"), [(4, 20), pytest.param(2, 34, marks=pytest.mark.slow), (1, 34)])
def test_a_server_with_slots_reads_each_document_about_once(tmp_path, slots, most_misses):
    kept, misses = [], []

    def with_slots(_, body, answer):
        document = body[body.index(b"Statement") :][:14]
        misses.append(document not in kept)
        kept[:] = [*(each for each in kept if each != document), document][-slots:]
        return 2, replace(answer, usage=replace(answer.usage, cache_read=0 if misses[-1] else 3000))

    endpoint = {"preset": "llamacpp", "limits": {"concurrency": 4}}
    play(
        tmp_path, documents(20), endpoint, study={"models": {"judge": GPT | {"id": "local"}}}, spoil=with_slots, tick=1
    )
    assert len(misses) == 240 and sum(misses) <= most_misses


def test_writes_stop_where_they_are_never_read(tmp_path):
    played = play(tmp_path, documents(60), cache=Cache(life=1))
    assert not played.ledger.cached_tokens and played.ledger.cache_write_tokens < played.ledger.input_tokens / 3


def test_calls_that_fail_together_do_not_pause_a_model_that_meets_its_floor(tmp_path):
    """The first two documents to go are unusable in all their calls, and the other 38 are usable."""
    study = {"gates": {"floor": {"stage": "ask", "min_ok_share": 0.9}}}
    study["estimates"] = {"e": {"method": "mean", "table": "ask", "value": "score", "gates": ["floor"]}}
    options = {"stage": {"parse": {"regex": r"(?P<score>\d)", "types": {"score": "int"}}}, "study": study, "text": "1"}

    def play_with(bad_documents, **more):
        def spoil(_, body, answer):
            seen.setdefault(document := body[body.index(b"Statement") :][:14], len(seen))
            return seen[document] < bad_documents and (2, replace(answer, text="no"))

        return play(tmp_path, documents(), {"limits": {"concurrency": 2}}, spoil=spoil, tick=0.25, **options, **more)

    seen = {}
    first = play_with(2, stop_after=40)
    assert sum(entry.reading.status != "ok" for entry in first.entries) == 24 and not first.floors.paused
    assert len(play_with(2, earlier=first.entries).entries) == 480
    seen = {}
    hopeless = play_with(40)
    assert hopeless.floors.paused and len(hopeless.sent) < 60
