import pytest

from ipamgc.errors import SetupError
from ipamgc.kube import transport
from tests.kubeconfig.servers import PROXIED_HOST, Server, Tunnel


@pytest.mark.parametrize(
    ("host", "variables", "through"),
    [
        (PROXIED_HOST, {"HTTPS_PROXY": "http://{proxy}"}, "http"),
        (PROXIED_HOST, {"https_proxy": "{proxy}"}, "http"),
        (PROXIED_HOST, {"HTTPS_PROXY": "socks5://{proxy}"}, "socks5"),
        (PROXIED_HOST, {"HTTPS_PROXY": "socks5://{proxy}", "https_proxy": "{proxy}"}, "socks5"),
        (PROXIED_HOST, {"HTTP_PROXY": "{proxy}", "ALL_PROXY": "{proxy}"}, None),
        (PROXIED_HOST, {"HTTPS_PROXY": "{proxy}", "NO_PROXY": "a.invalid, 0.0.0.0/8"}, None),
        (PROXIED_HOST, {"HTTPS_PROXY": "{proxy}", "no_proxy": "0.0.0.9/24"}, None),
        (PROXIED_HOST, {"HTTPS_PROXY": "{proxy}", "NO_PROXY": "10.0.0.0/8,.0,::/0"}, "http"),
        (PROXIED_HOST, {"HTTPS_PROXY": "{proxy}", "NO_PROXY": "0.0.0.0:{port}"}, None),
        (PROXIED_HOST, {"HTTPS_PROXY": "{proxy}", "NO_PROXY": "0.0.0.0:1"}, "http"),
        (PROXIED_HOST, {"HTTPS_PROXY": "{proxy}", "NO_PROXY": "*"}, None),
        ("127.0.0.1", {"HTTPS_PROXY": "{proxy}"}, None),
        ("localhost", {"HTTPS_PROXY": "{proxy}"}, None),
    ],
)
def test_the_environment(both, server, tunnel, host, variables, through):
    both.write(cluster={"server": f"https://{host}:{server.port}"})
    for name, value in variables.items():
        both.setenv(name, value.format(proxy=tunnel.address, port=server.port))
    both.agree()
    assert tunnel.seen == ([(through, host, "")] * 2 if through else [])


@pytest.mark.parametrize(
    ("server", "rule", "exempt"),
    [
        ("api.corp.invalid", "corp.invalid", True),
        ("corp.invalid", "CORP.invalid", True),
        ("api.corp.invalid", ".corp.invalid", True),
        ("api.corp.invalid", "*.corp.invalid", True),
        ("corp.invalid", ".corp.invalid", False),
        ("megacorp.invalid", "corp.invalid", False),
        ("corp.invalid", "corp.invalid:443", True),
        ("corp.invalid:6443", "corp.invalid:443", False),
        ("corp.invalid.", ",", False),
        ("[2001:db8::1]", "2001:db8::/32", True),
        ("[2001:db8::1]", "2001:db8:0::1", True),
        ("[2001:db8::1]:6443", "[2001:db8::1]:6443", True),
        ("[2001:db8::1]", "2001:db9::/32", False),
        ("[::1]", "", True),
    ],
)
def test_names_and_ipv6_in_no_proxy(server, rule, exempt):
    variables = {"HTTPS_PROXY": "proxy.invalid:3128", "NO_PROXY": rule}
    assert (transport.choose(f"https://{server}", "", variables) is None) == exempt


@pytest.mark.parametrize("scheme", ["http", "socks5"])
@pytest.mark.parametrize(("userinfo", "login"), [("", ""), ("me:p%40ss@", "me:p@ss")])
def test_a_proxy_url_overrides_the_environment(both, server, tunnel, scheme, userinfo, login):
    proxy = f"{scheme}://{userinfo}{tunnel.address}"
    both.write(cluster={"server": f"https://localhost:{server.port}", "proxy-url": proxy})
    both.setenv("NO_PROXY", "*")
    both.agree()
    # The name is the proxy's to resolve.
    assert tunnel.seen == [(scheme, "localhost", login)] * 2


@pytest.mark.parametrize("scheme", ["http", "socks5"])
def test_both_ends_are_verified_through_a_proxy(both, pki, scheme):
    user = {"client-certificate-data": pki.alice.data, "client-key-data": pki.alice.key_data}
    with Server(pki.named, pki.ca) as server, Tunnel(server.port) as tunnel:
        cluster = {"server": server.url, "proxy-url": f"{scheme}://{tunnel.address}"}
        both.write(cluster=cluster, user=user)
        assert "certificate is not trusted" in both.refuse()
        both.write(cluster=cluster | {"tls-server-name": "api.invalid"}, user=user)
        assert both.agree()["certificate"] == "alice"


@pytest.mark.parametrize("scheme", ["http", "socks5"])
def test_a_proxy_that_refuses_is_named_but_not_its_password(both, server, tunnel, scheme):
    tunnel.refuses = True
    both.write(cluster={"proxy-url": f"{scheme}://me:hunter2@{tunnel.address}"})
    message = both.refuse()
    assert ("proxy" in message, "hunter2" in message, server.seen) == (True, False, [])


def test_a_proxy_that_speaks_tls(both, server):
    with Tunnel(server.port, server.tls) as tunnel:
        both.write(cluster={"proxy-url": f"https://{tunnel.address}"})
        both.agree()
    assert tunnel.seen == [("http", "127.0.0.1", "")] * 2


def test_a_kind_of_proxy_that_is_not_supported(both, tunnel):
    both.write(cluster={"proxy-url": f"socks4://{tunnel.address}"})
    assert "proxy-url is not an http" in both.refuse()
    both.write(cluster={"server": f"https://{PROXIED_HOST}:{tunnel.leads_to}"})
    both.setenv("HTTPS_PROXY", f"socks4://{tunnel.address}")
    with pytest.raises(SetupError, match="HTTPS_PROXY is not an http"):
        both.ours()
    assert tunnel.seen == []


def test_a_netrc_file_is_not_read(both, tunnel):
    (both.folder / ".netrc").write_text("default login me password secret\n")
    both.setenv("HTTPS_PROXY", tunnel.address)
    both.write()
    assert both.agree()["authorization"] == ["Bearer lab"]
