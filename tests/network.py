"""Watching what a command does on the network."""

import ipaddress
import re
import shutil

import pytest

STRACE = ("strace", "--follow-forks", "--seccomp-bpf", "-qq", "-e", "trace=bind,connect,sendto,sendmsg,sendmmsg", "-o")


def traced(log):
    return (*STRACE, str(log)) if shutil.which("strace") else ()


def assert_loopback_only(log):
    if not log.exists():
        pytest.skip("strace is not installed")
    text = log.read_text()
    found = map(ipaddress.ip_address, set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', text)))
    addresses = [getattr(address, "ipv4_mapped", None) or address for address in found]
    assert addresses
    assert all(address.is_loopback for address in addresses), addresses
    assert "htons(53)" not in text  # Asking a local resolver is the first step of calling out.
