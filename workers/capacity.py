"""How many calls one worker process has in flight, over all the runs that it serves."""

import asyncio
import resource
import secrets
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from functools import cache

OWN_FILES = 40  # for Redis, storage and the interpreter


class Capacity:
    def __init__(self, concurrency: int) -> None:
        self.process = secrets.token_hex(6)
        self.limit = max(1, min(concurrency, spare_files() // 2))
        self.total = 0
        self.flying: Counter[str] = Counter()  # by limit scope
        self.accounts: dict[str, set[str]] = {}  # by session, those that it may send to now
        # Redis is told counts outright, so two runs must not claim at once.
        self.claiming = asyncio.Lock()

    def change(self, scopes: Iterable[str], by: int) -> None:
        self.total += by
        for scope in scopes:
            self.flying[scope] += by

    def room_for(self, accounts: set[str]) -> dict[str, int]:
        """An equal share for each account, so that a stalled provider cannot take every slot."""
        share = max(1, self.limit // len(accounts.union(*self.accounts.values())))
        return {account: share - self.flying[account] for account in accounts}


@cache
def spare_files() -> int:
    """How many connections this process may open, once its limit is raised as far as it goes."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65536 if hard == resource.RLIM_INFINITY else min(hard, 65536)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            soft = wanted
    return (wanted if soft == resource.RLIM_INFINITY else soft) - OWN_FILES
