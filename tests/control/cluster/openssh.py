"""OpenSSH on test hosts, with keys and settings that exist only there."""

import subprocess
from pathlib import Path

from tests.control.cluster.network import HEAD
from tests.support import wait_for

SERVER = """
ListenAddress {address}
HostKey {folder}/host_key
AuthorizedKeysFile {folder}/user_key.pub
StrictModes no
UsePAM no
PasswordAuthentication no
PidFile none
SetEnv {variables}
ForceCommand printf 'Welcome to {host}.\\nNo newline ends this banner'; eval "$SSH_ORIGINAL_COMMAND"
"""
CLIENT = """
IdentityFile {folder}/user_key
IdentitiesOnly yes
IdentityAgent none
UserKnownHostsFile {folder}/known_hosts
"""
# ssh takes the user's home from /etc/passwd, and the real one must stay out of this.
ACCOUNTS = "root:*:0:0::{folder}:/bin/sh\nsshd:*:100:65534::/run/sshd:/usr/sbin/nologin\n"


def serve(lab, network):
    folder = lab.folder / "ssh"
    (folder / ".ssh").mkdir(0o700, parents=True)
    for key in ("host_key", "user_key"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    (folder / "known_hosts").write_text("* " + (folder / "host_key.pub").read_text())
    (folder / ".ssh/config").write_text(CLIENT.format(folder=folder))
    (folder / "passwd").write_text(ACCOUNTS.format(folder=folder))
    own_accounts = f'mount --bind {folder}/passwd /etc/passwd && mkdir /run/sshd && exec "$@"'
    network.spawn(HEAD, "sh", "-c", own_accounts, "-", "true").finish()
    servers = []
    for host in network.hosts:
        variables = {"PATH": f"{Path(lab.python).parent}:/usr/bin:/bin", "PYTHONPATH": lab.site}
        variables |= network.clock_variables(host)
        words = " ".join(f"{name}={value}" for name, value in variables.items())
        settings = SERVER.format(folder=folder, address=network.addresses[host], host=host, variables=words)
        (folder / host).write_text(settings)
        sshd = ("/usr/sbin/sshd", "-D", "-e", "-f", folder / host)
        servers.append(network.spawn(host, "sh", "-c", own_accounts, "-", *sshd))
    wait_for(lambda: all("listening" in s.stderr or s.process.poll() is not None for s in servers))
    assert all("listening" in server.stderr for server in servers), [server.stderr for server in servers]
