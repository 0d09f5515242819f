"""The reader where copying is restricted."""

import os

import pytest

# Installs a seccomp filter on every thread, which answers process_vm_readv with this action.
FILTER = """
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

int forbid(unsigned action) {
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, action),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {4, steps};
    return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
           syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &filter);
}
"""
KILL_PROCESS, REFUSE = 0x80000000, 0x00050001


@pytest.mark.parametrize("action", [KILL_PROCESS, REFUSE])
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_filter_against_process_vm_readv_changes_nothing(reader_lab, action, when):
    reader_lab.compile_library(FILTER)
    program = """
    import ctypes, os, sys
    def forbid(): assert ctypes.CDLL("./library.so").forbid(ctypes.c_uint(int(sys.argv[1]))) == 0

    if sys.argv[2] == "before": forbid()
    from reader_driver import Reader, park
    reader, descriptors = Reader(), os.listdir("/proc/self/fd")
    park("other")
    if sys.argv[2] == "after": forbid()
    assert [(each.name, each.names[0]) for each in reader.threads()] == [
        ("MainThread", "<module>"), ("other", "Thread._bootstrap")]
    assert os.listdir("/proc/self/fd") == descriptors
    """
    reader_lab.run(program, action, when)


def test_with_a_filter_and_no_descriptor_left_it_says_so_and_recovers(reader_lab):
    reader_lab.compile_library(FILTER)
    program = f"""
    import ctypes, resource
    from reader_driver import Reader
    reader, limits = Reader(), resource.getrlimit(resource.RLIMIT_NOFILE)
    assert ctypes.CDLL("./library.so").forbid(ctypes.c_uint({KILL_PROCESS})) == 0
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    assert reader.threads() == [] and b"no file descriptors left" in reader.fault()
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert reader.own().names == ["<module>"] and reader.fault() is None
    """
    reader_lab.run(program)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
@pytest.mark.parametrize("keeps_descriptors", [False, True])
def test_it_still_reads_after_setuid(reader_lab, keeps_descriptors):
    program = f"""
    import os
    from reader_driver import Reader
    os.setuid(65534)
    assert Reader(keeps_descriptors={keeps_descriptors}).own().names == ["<module>"]
    """
    reader_lab.run(program)
