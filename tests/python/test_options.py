"""How both programs read numbers, and what wrong usage ends with."""

import os
import subprocess

import pytest

import tensorbus
from support import MIB, PATIENCE, Broker

RAM = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def run(*words, **variables):
    return subprocess.run(
        words, env=os.environ | variables, capture_output=True, text=True, timeout=PATIENCE, check=False
    )


@pytest.mark.parametrize(
    ("size", "wanted"),
    [
        ("1.5GiB", 1536 * MIB),
        (".5 gi", 512 * MIB),
        ("010MiB", 10 * MIB),
        ("08388608", 8 * MIB),
        ("1.1GB", 1_100_000_000),
        ("2G", 2_000_000_000),
        ("64TiB", 64 << 40),
        ("50%", RAM // 2),
        ("12.5%", RAM // 8),
    ],
)
def test_a_quota_is_decimal_and_may_be_a_fraction_or_a_share_of_ram(broker, size, wanted):
    other = Broker(broker.socket + "2", size)
    try:
        with tensorbus.connect(other.socket) as bus:
            assert bus.stats()["quota_bytes"] == wanted
    finally:
        other.kill()


BAD_SIZES = [
    "0x10MiB",
    "0xf",
    "1e9",
    "1,5GiB",
    "1.2.3GiB",
    "GiB",
    "nan",
    "-1GiB",
    "1MiB",
    "65TiB",
    "9" * 400,
    "0%",
    "101%",
    "8 bits",
]


@pytest.mark.parametrize(
    ("option", "value"),
    [
        *[("quota", size) for size in BAD_SIZES],
        ("client-memory", "0x10MiB"),
        ("device-quota", "50%"),
        ("idle-exit", "0x10"),
        ("idle-exit", "nan"),
        ("group", "no such group"),
        ("metrics", "127.0.0.1:65536"),
    ],
)
def test_a_bad_value_is_wrong_usage_and_takes_one_line(option, value):
    variable = "TENSORBUS_" + option.upper().replace("-", "_")
    for outcome in run("tensorbusd", f"--{option}={value}"), run("tensorbusd", **{variable: value}):
        assert outcome.returncode == 2
        [line] = outcome.stderr.splitlines()
        assert f"--{option}" in line
        assert value in line


@pytest.mark.parametrize("word", ["--unknown", "stray", "--quota", "--systemd"])
def test_other_wrong_usage_ends_with_2(word):
    assert run("tensorbusd", word).returncode == 2


def test_the_other_sizes_are_read_alike():
    assert "already running" in run("tensorbusd", "--device-quota=1.5GiB", "--client-memory=09%").stderr


def test_a_count_is_decimal():
    def lines(count):
        return len(run("tensorbus", "top", "--interval=0.01", "--count", count).stdout.splitlines())

    assert lines("010") == lines("10") > lines("8")
    for word in "--count=0x10", "--count=0", "--interval=nan", "--interval=0x1":
        assert run("tensorbus", "top", word).returncode == 2
