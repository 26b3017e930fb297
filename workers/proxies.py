"""Which proxy the environment names for an address."""

from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

from panelrun.errors import InputError


def proxy_for(url: str) -> str | None:
    """aiohttp's own `trust_env` ignores ALL_PROXY, reads ~/.netrc, and costs two trips to a thread for each request."""
    address, proxies = urlsplit(url), getproxies()
    kind = next((kind for kind in (address.scheme, "all") if proxies.get(kind)), None)
    if kind is None or proxy_bypass(address.netloc):
        return None
    # No message repeats the proxy's address, which may hold a password.
    variable, named = f"{kind.upper()}_PROXY", proxies[kind] if "://" in proxies[kind] else f"http://{proxies[kind]}"
    try:
        proxy = urlsplit(named)
        is_valid = proxy.scheme and proxy.hostname and proxy.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise InputError(f"{variable} does not hold a valid address; write it as http://HOST:PORT")
    if proxy.scheme not in ("http", "https"):
        raise InputError(
            f"{variable}: a {proxy.scheme}:// proxy is not supported; name an http:// or https:// one, "
            f"or add {address.hostname} to NO_PROXY"
        )
    return named
