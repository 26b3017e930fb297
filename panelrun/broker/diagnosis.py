"""What panelrun needs of a Redis server, and in plain words what a server lacks."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import redis
from redis.exceptions import NoPermissionError, NoScriptError

from panelrun.broker.jobs import CONNECTION_OPTIONS, shown_address
from panelrun.errors import InputError

Problem = Literal["unreachable", "login", "rights", "cluster", "full", "read_only", "refusing"]
STEADY_AFTER_S = 3.0  # a full Redis takes some commands between those that it refuses

_KEY = "panelrun:check"
KEY_PATTERNS = {"panelrun:*": [_KEY], "arq:*": ["arq:job:check", "arq:in-progress:check", "arq:queue:check"]}
# Each right, with arguments that try it harmlessly. Inside a script, a refusal would not name the command.
COMMANDS: dict[str, tuple[str | int, ...]] = {
    "mset": (_KEY, ""),
    "set": (_KEY, "", "EX", 10),
    "append": (_KEY, ""),
    "psetex": (_KEY, 10_000, ""),
    "get": (_KEY,),
    "mget": (_KEY, f"{_KEY}:other"),  # in two hash slots, which a cluster refuses
    "object|encoding": (_KEY,),
    "hset": (_KEY, "", ""),
    "hget": (_KEY, ""),
    "hgetall": (_KEY,),
    "hincrby": (_KEY, "", 0),
    "hdel": (_KEY, ""),
    "sadd": (_KEY, ""),
    "scard": (_KEY,),
    "sismember": (_KEY, ""),
    "smembers": (_KEY,),
    "srem": (_KEY, ""),
    "zadd": (_KEY, 0, ""),
    "zcard": (_KEY,),
    "zrange": (_KEY, 0, 0),
    "zscore": (_KEY, ""),
    "zrem": (_KEY, ""),
    "zremrangebyrank": (_KEY, 0, 0),
    "zremrangebyscore": (_KEY, 0, 0),
    "del": (_KEY,),
    "time": (),
    "script|load": ("return",),
    "evalsha": ("0" * 40, 0),
}
_BY_WORDS: list[tuple[tuple[str, ...], Problem, str]] = [
    (
        ("CROSSSLOT", "CLUSTERDOWN", "MOVED ", "in cluster mode"),
        "cluster",
        "is a cluster, which panelrun cannot use; name a single server, or leave out --redis",
    ),
    (
        ("'maxmemory'",),
        "full",
        "is full; raise its maxmemory, or free some of it. A run queues up to 32 MB of requests there",
    ),
    (("read only replica", "MASTERDOWN"), "read_only", "is a read-only replica; name its primary"),
]


class UnusableRedisError(redis.RedisError):
    """Why a Redis cannot be used, and what to do about it."""

    def __init__(self, problem: Problem, message: str) -> None:
        super().__init__(message)
        self.problem = problem


class RedisHealth:
    """What is wrong with one Redis. A refusal is remembered until the server has worked for a while."""

    def __init__(self, url: str) -> None:
        self.error: UnusableRedisError | None = None
        self._url, self._address = url, shown_address(url)
        self._failed_at = 0.0

    @property
    def problem(self) -> Problem | None:
        return self.error.problem if self.error else None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Any error of Redis's leaves as an UnusableRedisError."""
        try:
            yield
        except redis.RedisError as error:
            raise self.note(error) from None
        self.note_success()

    def check(self) -> None:
        with self.watching():
            self.try_everything()

    def note(self, error: Exception) -> UnusableRedisError:
        self.error, self._failed_at = self._explain(error), time.monotonic()
        return self.error

    def note_success(self) -> None:
        if self.problem == "unreachable" or time.monotonic() - self._failed_at > STEADY_AFTER_S:
            self.error = None

    def _explain(self, error: Exception) -> UnusableRedisError:
        if isinstance(error, UnusableRedisError):
            return error
        if isinstance(error, redis.AuthenticationError):
            return self._unusable("login", f"refuses the user name or password: {error}")
        if not isinstance(error, redis.ResponseError):
            return self._unusable("unreachable", f"does not answer: {error}")
        if known := self._by_words(error):
            return known
        try:
            self.try_everything()
        except UnusableRedisError as cause:
            return cause
        except redis.RedisError:
            pass  # the first error is then the best account
        return self._unusable("rights" if isinstance(error, NoPermissionError) else "refusing", f"says: {error}")

    def try_everything(self) -> None:
        """All that a scheduler or a worker will ask of the server."""
        trials = [(f"+{name}", (*name.split("|"), *arguments)) for name, arguments in COMMANDS.items()]
        for pattern, keys in KEY_PATTERNS.items():
            trials += [(f"~{pattern}", ("set", key, "", "XX", "GET")) for key in keys]  # it reads, and could write
        with redis.Redis.from_url(self._url, **CONNECTION_OPTIONS) as server:
            server.response_callbacks.clear()
            pipeline = server.pipeline(transaction=False)
            for _, command in trials:
                pipeline.execute_command(*command)
            answers = pipeline.execute(raise_on_error=False)
        missing, refusals = [], []
        for (right, command), answer in zip(trials, answers, strict=True):
            if isinstance(answer, NoPermissionError):
                if right.startswith("~") == ("to access" in str(answer)):  # it tells keys from commands
                    missing.append(right)
            elif isinstance(answer, redis.ResponseError) and not _is_expected(answer):
                refusals.append(self._by_words(answer) or self._unusable("refusing", f"refuses {command[0]}: {answer}"))
        if missing:
            rights = " ".join(dict.fromkeys(missing))
            raise self._unusable("rights", f"denies this user rights that panelrun needs; add to its ACL: {rights}")
        if refusals:
            raise refusals[0]

    def _by_words(self, error: Exception) -> UnusableRedisError | None:
        """Not by class, since Redis 6 wraps the error of a command in a script."""
        for signs, problem, words in _BY_WORDS:
            if any(sign in str(error) for sign in signs):
                return self._unusable(problem, words)
        return None

    def _unusable(self, problem: Problem, words: str) -> UnusableRedisError:
        return UnusableRedisError(problem, f"Redis at {self._address} {words}")


def require_usable(url: str) -> None:
    try:
        RedisHealth(url).check()
    except UnusableRedisError as error:
        raise InputError(f"--redis: {error}") from None
    except (OSError, ValueError, TypeError) as error:  # an option in the URL
        raise InputError(f"--redis: cannot use {shown_address(url)}: {error}") from None


def _is_expected(error: Exception) -> bool:
    """The trials use a string as every type of key, and name no real script."""
    return isinstance(error, NoScriptError) or str(error).startswith("WRONGTYPE")
