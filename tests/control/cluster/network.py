"""Test hosts made of namespaces, on a switch of their own. Nothing in them can reach any other address.

Each has its own network, name, pids and clocks, and its own /run and FSPROF_DIR. All else is this machine's.
"""

import os
import subprocess
from pathlib import Path

import psutil
import pytest

# Linux has no namespace for the time of day. And the product would undo a time namespace that it could see,
# which it cannot do to another machine's clock.
OWN_CLOCKS = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>
#include <time.h>
int open64(const char *path, int flags, int mode) {
    int (*real)(const char *, int, ...) = dlsym(RTLD_NEXT, "open64");
    return real(strstr(path, "/timens_offsets") ? "/dev/null" : path, flags, mode);
}
int clock_gettime(clockid_t clock, struct timespec *time) {
    static int (*real)(clockid_t, struct timespec *);
    if (!real) real = dlsym(RTLD_NEXT, "clock_gettime");
    int result = real(clock, time);
    if (clock == CLOCK_REALTIME) time->tv_sec += SKEW;
    return result;
}
"""
HEAD = "head"  # has the switch, and is where the user sits
# As pid 1 it reaps orphans, and its end takes the whole host with it.
BOOT = """
set -e
hostname "$1"
mount --bind "$2" /etc/hosts
for folder in /run /dev/shm "$3"; do mount -t tmpfs -o mode=755 none "$folder"; done
ip link set lo up
echo
while :; do sleep 1000 & wait; done
"""


def require(*programs):
    for program in programs:
        if not any(Path(folder, program).exists() for folder in ("/usr/bin", "/usr/sbin", "/bin", "/sbin")):
            pytest.skip(f"{program} is not installed")
    probe = ["unshare", "--net", "--mount", "--uts", "--pid", "--time", "--fork", "true"]
    if os.geteuid() or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("test hosts need root, and network, pid and time namespaces")


class Network:
    def __init__(self, lab, skews_s):
        """`skews_s` names the hosts, and says how far ahead the clocks of each are."""
        self._lab = lab
        self.skews_s = {HEAD: 0} | skews_s
        self.hosts = list(skews_s)
        self.addresses = {name: f"10.213.0.{number}" for number, name in enumerate(self.skews_s, 1)}
        names = "".join(f"{address} {name}\n" for name, address in self.addresses.items())
        (lab.folder / "hosts").write_text("127.0.0.1 localhost\n" + names)
        lab.home.mkdir(0o700)
        self._pids = {name: self._boot(name) for name in self.skews_s}
        self._ip(HEAD, "link add eth0 type bridge", *self._bring_up(HEAD))
        for number, host in enumerate(self.hosts):
            self._ip(HEAD, f"link add port{number} type veth peer eth0 netns {self._pids[host]}")
            self._ip(HEAD, f"link set port{number} master eth0 up")
            self._ip(host, *self._bring_up(host))

    def _boot(self, name):
        ahead = str(self.skews_s[name])
        spaces = ["--net", "--uts", "--ipc", "--pid", "--mount-proc", "--time"]
        spaces += ["--monotonic", ahead, "--boottime", ahead, "--fork", "--kill-child"]
        lab = self._lab
        holder = lab.spawn("unshare", *spaces, "sh", "-c", BOOT, "-", name, lab.folder / "hosts", lab.home)
        holder.hear()
        if self.skews_s[name]:
            build = [
                "gcc",
                "-shared",
                "-fPIC",
                f"-DSKEW={ahead}",
                "-xc",
                "-",
                "-o",
                lab.folder / f"{name}.so",
            ]
            subprocess.run(build, input=OWN_CLOCKS.encode(), check=True)
        (init,) = psutil.Process(holder.pid).children()
        return init.pid

    def _bring_up(self, host):
        return f"address add {self.addresses[host]}/24 dev eth0", "link set eth0 up"

    def _ip(self, host, *commands):
        argv = ["nsenter", f"--target={self._pids[host]}", "--net", "ip", "-batch", "-"]
        subprocess.run(argv, input="\n".join(commands).encode(), check=True)

    def clock_variables(self, host):
        return {"LD_PRELOAD": self._lab.folder / f"{host}.so"} if self.skews_s[host] else {}

    def spawn(self, host, *argv, env=None):
        enter = ["nsenter", f"--target={self._pids[host]}", "--all", f"--wd={self._lab.folder}"]
        return self._lab.spawn(*enter, *argv, env=self.clock_variables(host) | (env or {}))

    def fsprof(self, *args, host=HEAD, code=0):
        return self.spawn(host, self._lab.python, "-m", "forksafe_prof", *args).finish(code)

    def unplug(self, host):
        self._ip(HEAD, f"route add unreachable {self.addresses[host]}")
