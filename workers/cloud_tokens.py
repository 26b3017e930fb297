"""Short-lived tokens from each cloud's own library. Every function here may block on the network."""

import logging
from collections.abc import Callable
from datetime import timedelta
from types import SimpleNamespace

from panelrun.providers.clouds import aws_region

# Gives a token that is good for some minutes yet, and any headers that go with it.
TokenSource = Callable[[], tuple[str, dict[str, str]]]


def _aws(base_url: str) -> TokenSource:
    from aws_bedrock_token_generator import provide_token  # type: ignore[import-untyped]
    from botocore.session import Session  # type: ignore[import-untyped]

    # The session keeps its credentials, and renews those of a role or a sign-on before they expire.
    credentials = SimpleNamespace(load=Session().get_credentials)
    return lambda: (provide_token(aws_region(base_url), credentials, timedelta(minutes=15)), {})


def _google(base_url: str) -> TokenSource:
    import google.auth
    from google.auth.transport.requests import Request

    logging.getLogger("google.auth").setLevel(logging.ERROR)  # it would ask for a project, which the address names
    credentials, _ = google.auth.default(scopes=["https://www.googleapis.com/auth/cloud-platform"])
    payer = {"x-goog-user-project": credentials.quota_project_id} if credentials.quota_project_id else {}

    def token() -> tuple[str, dict[str, str]]:
        if not credentials.valid:  # which it stops being 225 s before it expires
            credentials.refresh(Request())  # type: ignore[no-untyped-call]
        return str(credentials.token), payer

    return token


def _entra(base_url: str) -> TokenSource:
    from azure.identity import DefaultAzureCredential, get_bearer_token_provider

    logging.getLogger("azure.identity").setLevel(logging.CRITICAL)  # it would log each error, unredacted
    token = get_bearer_token_provider(DefaultAzureCredential(), "https://cognitiveservices.azure.com/.default")
    return lambda: (token(), {})


TOKEN_SOURCES: dict[str, Callable[[str], TokenSource]] = {"aws": _aws, "google": _google, "entra": _entra}
