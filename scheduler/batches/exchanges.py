"""One batch at its provider, and the exchanges about it, which run in a thread so that the scheduler never waits."""

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from typing import Any

from panelrun.providers.batches import base as wire
from panelrun.providers.batches.apis import batch_api
from panelrun.providers.steps import Steps
from panelrun.providers.wire import Route
from panelrun.storage.attempts import Intent
from panelrun.workers.keys import Credentials


class Batch:
    """A submitted batch: what is known of it, and the one exchange about it that may be under way."""

    def __init__(self, route: Route, token: str, intents: Sequence[Intent], now: float, *, simulated: bool) -> None:
        self.route = route
        self.secrets = Credentials(route).secrets
        self.submission = wire.Submission(token, tuple(intent.call for intent in intents), intents[0].at)
        self.attempts = [intent.attempt for intent in intents]
        self.provider_id: str | None = None
        self.in_doubt_since = now  # by when any request to create it had left
        self.look_at = self.looked_at = now
        self.failures = 0  # of looks, in a row
        self.was_seen = False  # the provider has answered about it in this sitting
        self.is_stuck = False  # the provider will not say what became of it, so it is left for a later sitting
        self.is_submitting = False
        self.exchange: Future[Any] | None = None
        self._api = batch_api(route, self.secrets.key)
        self._simulated = simulated

    def submit(self, calls: Sequence[wire.Call], may_spend: Callable[[], bool]) -> None:
        """The exchange gives the provider's id."""
        self.is_submitting = True
        self._start(self._api.submit(self.submission.token, calls), may_spend)

    def look(self, known_ids: Collection[str], now: float) -> None:
        """The exchange gives a Search while the id is unknown, then None until there are BatchResults."""
        self.looked_at = now
        self._start(self._poll(self.provider_id) if self.provider_id else self._api.find(self.submission, known_ids))

    def _poll(self, provider_id: str) -> Steps[wire.BatchResults | None]:
        state = yield from self._api.poll(provider_id)
        return (yield from self._api.results(self.submission, state)) if state.ended else None

    def _start(self, steps: Steps[Any], may_spend: Callable[[], bool] | None = None) -> None:
        from panelrun.workers.transport import start_steps  # a run with no batch starts sooner without aiohttp

        self.exchange = start_steps(steps, self.secrets, use_proxy=not self._simulated, may_spend=may_spend)
