"""The clouds whose own libraries give short-lived tokens, and the hosts that each token may go to."""

import re

import msgspec

from panelrun.providers.presets import origin


class Cloud(msgspec.Struct, frozen=True):
    """A cloud's sign-in, which stands in for a key."""

    extra: str  # of our package, which installs the vendor's library
    hosts: str  # a pattern for the whole host
    example: str  # of a base_url
    login: str  # how to get a credential


_REGION = r"[a-z]+(?:-[a-z]+)+-\d+"
CLOUDS = {
    "aws": Cloud(
        "bedrock",
        rf"bedrock-(?:mantle|runtime(?:-fips)?)\.{_REGION}\.(?:api\.aws|amazonaws\.com)",
        "https://bedrock-mantle.us-east-1.api.aws/openai/v1",
        "run `aws sso login`, or set AWS_PROFILE or AWS_ACCESS_KEY_ID",
    ),
    "google": Cloud(
        "vertex",
        r"(?:(?:[a-z]+-[a-z]+\d+-)?aiplatform|aiplatform\.[a-z]+\.rep)\.googleapis\.com",
        "https://aiplatform.googleapis.com/v1/projects/PROJECT/locations/global/publishers/google",
        "run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS",
    ),
    "entra": Cloud(
        "azure",
        r"[a-z0-9-]+\.(?:openai|cognitiveservices|services\.ai)\.azure\.com",
        "https://NAME.openai.azure.com/openai/v1",
        "run `az login`, or set AZURE_TENANT_ID, AZURE_CLIENT_ID and AZURE_CLIENT_SECRET",
    ),
}


def is_own_host(auth: str, url: str) -> bool:
    return auth in CLOUDS and re.fullmatch(f"https://{CLOUDS[auth].hosts}", origin(url)) is not None


def aws_region(url: str) -> str:
    """Of an address that is Bedrock's own."""
    return origin(url).split(".")[1]
