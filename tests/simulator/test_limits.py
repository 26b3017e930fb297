import pytest

from panelrun.simulator.config import Limits
from panelrun.simulator.exchange import RejectedError
from panelrun.simulator.limits import Limiter, Slots


class Provider:
    """A limiter on a clock that the test moves."""

    def __init__(self, **limits):
        self.now = 600.0
        self.limiter = Limiter(Limits(**limits), lambda: self.now)

    def wait(self, input_tokens=10, output_tokens=10, cap=None, seconds=0):
        amounts = self.limiter.amounts(input_tokens, output_tokens, cap)
        try:
            self.limiter.check(amounts, 0)
        except RejectedError as rejection:
            return rejection.retry_after or rejection.kind
        self.limiter.take(amounts, output_tokens, seconds)
        return 0

    def burst(self, **request):
        return sum(self.wait(**request) == 0 for _ in range(200))


@pytest.mark.parametrize(("kind", "admitted"), [("bucket", 610), ("fixed_window", 600), ("sliding_window", 600)])
def test_a_greedy_client_gets_the_limit_and_the_burst(kind, admitted):
    provider, passed = Provider(rpm=600, kind=kind), 0
    for tick in range(6000):
        provider.now = 600 + tick / 100
        passed += provider.wait() == 0
    assert admitted - 1 <= passed <= admitted


@pytest.mark.parametrize("kind", ["bucket", "fixed_window", "sliding_window"])
def test_the_stated_wait_is_just_enough(kind):
    provider = Provider(tpm=6000, kind=kind, window_seconds=2)
    provider.now += 0.5
    assert provider.burst() > 0
    provider.now += provider.wait() - 0.001
    assert provider.wait() == pytest.approx(0.001)
    provider.now += 0.002
    assert provider.wait() == 0


def test_a_fixed_window_refills_at_its_edge_and_a_sliding_one_does_not():
    for kind, after_the_edge in (("fixed_window", 60), ("sliding_window", 0)):
        provider = Provider(rpm=60, kind=kind)
        provider.now += 59
        assert provider.burst() == 60
        provider.now += 2
        assert provider.burst() == after_the_edge


def test_output_is_charged_at_the_cap_or_at_what_was_made():
    assert Provider(output_tpm=1000, kind="fixed_window").burst(cap=100) == 10
    assert Provider(output_tpm=1000, kind="fixed_window", counts_max_tokens=False).burst(cap=100) == 100
    assert Provider(input_tpm=1000, kind="fixed_window").burst(cap=100) == 100


def test_a_request_above_the_burst_is_owed_and_one_above_the_minute_never_passes():
    provider = Provider(input_tpm=600)
    assert provider.wait(input_tokens=601) == "too_large"
    assert provider.wait(input_tokens=300) == 0
    assert provider.wait(input_tokens=300) == pytest.approx(30)


def test_rejected_requests_can_count_against_the_limit():
    provider = Provider(rpm=60, counts_rejected=True)
    assert [provider.wait() for _ in range(4)] == [0, 1, 2, 3]


def test_output_that_is_charged_as_it_is_made_stops_only_later_requests():
    provider = Provider(output_tpm=6000, burst_seconds=10, counts_max_tokens=False)
    assert [provider.wait(output_tokens=800, cap=32_000, seconds=8) for _ in range(4)] == [0] * 4
    provider.now += 2
    assert next(provider.limiter.statuses()).remaining == 1000 - 800 + 100  # the first 400 have had a second to drain
    provider.now += 6
    assert provider.wait() == pytest.approx((3200 - 700 - 999) / 100)


@pytest.mark.parametrize(("counts_max_tokens", "share"), [(True, 0.5), (False, 0.1)])
def test_the_use_of_a_limit_is_what_was_charged_over_what_was_allowed(counts_max_tokens, share):
    provider = Provider(output_tpm=6000, rpm=120, counts_max_tokens=counts_max_tokens)
    for _ in range(1001):
        assert provider.wait(output_tokens=10, cap=50, seconds=3) == 0
        provider.now += 1
    assert provider.limiter.use() == pytest.approx({"output-tokens": share, "requests": 0.5}, rel=0.002)


def test_slots_take_requests_in_order_of_arrival():
    slots = Slots(2)
    assert [slots.queue(seconds, 100) for seconds in (10, 3, 4, 1, 1)] == [0, 0, 3, 7, 8]
    assert slots.queue(1, 120) == 0
