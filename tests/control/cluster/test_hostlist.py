"""Host names, host files, and the options that choose hosts."""

import pytest

from forksafe_prof._base.errors import UsageError
from forksafe_prof._control.cluster import clock, hostlist, starting


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("a,b, c,,a", "a b c"),
        ("node[08-10,3]", "node08 node09 node10 node3"),
        ("r[1-2]n[0-1].x,login", "r1n0.x r1n1.x r2n0.x r2n1.x login"),
        ("me@10.0.0.[9-10] pod/a fe80::1%eth0", "me@10.0.0.9 me@10.0.0.10 pod/a fe80::1%eth0"),
    ],
)
def test_lists_and_ranges(text, names):
    assert hostlist.parse([text]) == names.split()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_a_host_file_as_launchers_and_editors_write_it(tmp_path, encoding, ending):
    lines = [
        "# café",
        "",
        "a slots=4 max-slots=8",
        " b\tslots = 2 # -x",
        "a",
        "c:4",
        "d 16 all.q@d UNDEFINED",
    ]
    (tmp_path / "hosts").write_bytes(
        ending.join([*lines, "e[1-2] f", "10.0.0.1", "fe80::1"]).encode(encoding)
    )
    assert hostlist.read_file(tmp_path / "hosts") == [*"abcd", "e1", "e2", "f", "10.0.0.1", "fe80::1"]


def test_a_utf_16_host_file_is_refused_with_the_cure(tmp_path):
    (tmp_path / "hosts").write_text("a\nb\n", "utf-16")
    with pytest.raises(UsageError, match=r"hosts: .* UTF-16 .* save it as UTF-8"):
        hostlist.read_file(tmp_path / "hosts")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("-oProxyCommand=x", "starts with '-'"),
        ("a,-b", "starts with '-'"),
        ("me@-b", "starts with '-'"),
        ("a;b", "not a host name"),
        ("$(a)", "not a host name"),
        ("node[1-3", "not a host name"),
        ("node[3-1]", "bad range"),
        ("node[]", "bad range"),
        ("node[1-999999999999]", "limit of 10000"),
        ("a[1-999]b[1-999]c[1-999]", "limit of 10000"),
        ("a[1-9000],b[1-9000]", "limit of 10000"),
    ],
)
def test_bad_names_are_refused(tmp_path, text, cause):
    with pytest.raises(UsageError, match=cause):
        hostlist.parse([text])
    (tmp_path / "hosts").write_text(f"# first\n{text}\n")
    with pytest.raises(UsageError, match=f"line 2: .*{cause}"):
        hostlist.read_file(tmp_path / "hosts")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--via", "false {host}", "--hosts=-v"], "starts with '-'"),
        (["--via", "false {host}", "--hostfile", "/dev/null"], "names no host"),
        (["--via", "false {host}", "--hostfile", "/dev/zero"], "over the limit"),
        (["--via", "false {host}", "--hosts", ""], "names no host"),
        (["--via", "false {host}"], "needs --hosts"),
        (["--via", "false", "--hosts", "a,b"], "needs {host}"),
        (["--via", "false 'a"], "no closing quotation"),
        (["--via", "no-such-launcher"], "not on the PATH"),
        (["--via", "false {host}", "--hosts", "a,b", "--pid", "1"], "on one host"),
        (["--via", "false {host}", "--hosts", "a", "-o", "{rank}.json"], "use --per-process"),
        (["--via", "false {host}", "--hosts", "a/b,a_b", "-o", "{host}.json"], "share a file"),
        (["--slurm-job=--all"], "not a job id"),
        (["--remote-fsprof", "fsprof"], "go with --hosts"),
    ],
)
def test_bad_usage_is_refused_before_any_host_is_reached(lab, flags, cause):
    assert cause in lab.fsprof("trace", *flags, code=2).stderr


def test_the_true_offset_is_within_the_uncertainty_despite_uneven_delays_and_drift():
    def measure(offset_ns, *delays_ns):
        return clock.Offset.narrowest(
            [clock.Offset.of_round_trip(0, out + offset_ns, out + back) for out, back in delays_ns]
        )

    before = measure(7000, (10, 900), (500, 30))
    assert before == (6970, 7010) and clock.estimate([before]) == (6990, 20)
    offset_ns, uncertainty_ns = clock.estimate([before, measure(7400, (5, 5))])
    assert offset_ns - uncertainty_ns <= 7000 and 7400 <= offset_ns + uncertainty_ns < 7450


def test_the_first_step_is_ahead_of_the_fastest_host_and_near_for_a_slow_job():
    second_ns = 10**9
    assert 1101 < starting.first_step([starting.Pace(1000, 1001, 100, 0)] * 2, second_ns) < 1300
    assert starting.first_step([starting.Pace(7, 7, 0, 0), starting.Pace(8, 8, 0, 0)], second_ns) == 10
    assert starting.first_step([starting.Pace(7, 7, 1, 0), starting.Pace(80, 80, 1, 0)], second_ns) is None


def test_a_host_that_stalled_while_it_was_watched_is_not_taken_for_another_job():
    assert starting.first_step([starting.Pace(1000, 1000, 100, 0), starting.Pace(970, 970, 25, 0)], 10**9)


def test_a_slow_job_is_not_made_to_wait_for_a_fast_ones_step_number():
    assert starting.first_step([starting.Pace(100, 100, 1, 0), starting.Pace(300, 300, 100, 0)], 0) is None
    assert starting.first_step([starting.Pace(9, 9, 1, 0), starting.Pace(300, 300, 100, 0)], 10**9) is None
