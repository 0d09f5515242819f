/* As much of ZMTP 3.0 as a DEALER with no security mechanism needs, over one Unix socket.
 *
 * libzmq itself stays out of workers: its threads and descriptors abort programs that close descriptors. */
#include "monitor/monitor.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define GREETING_BYTES 64
#define MAX_INCOMING_BYTES 4096 /* the daemon sends workers only short orders */
#define MAX_BACKLOG_BYTES (1u << 20)

enum { MORE = 1, LONG = 2, COMMAND = 4 };

static const char greeting[GREETING_BYTES] = "\xff\0\0\0\0\0\0\0\0\x7f\x03\0NULL";
static const char ready[] = "\x04\x1c\x05READY\x0bSocket-Type\0\0\0\x06"
                            "DEALER";

static struct {
    Descriptor socket;
    bool is_greeted, is_ready; /* the server discards messages from a client that leaves before it is ready */
    size_t received, taken; /* of `incoming` */
    char *backlog;
    size_t backlog_size;
} connection = {.socket.fd = -1};
static unsigned char incoming[MAX_INCOMING_BYTES];

int zmtp_descriptor(void) { return connection.socket.fd; }

bool zmtp_has_backlog(void) { return connection.backlog_size; }

/* With no shutdown: a child must not end its parent's connection. */
void zmtp_close(bool may_free) {
    descriptor_close(&connection.socket);
    if (may_free) free(connection.backlog);
    connection = (__typeof__(connection)){.socket.fd = -1};
}

static void queue(const void *data, size_t size) {
    if (connection.socket.fd < 0) return;
    size_t total = connection.backlog_size + size;
    char *grown = total <= MAX_BACKLOG_BYTES ? realloc(connection.backlog, total) : NULL;
    if (!grown) return zmtp_close(true);
    memcpy(grown + connection.backlog_size, data, size);
    connection.backlog = grown;
    connection.backlog_size = total;
}

static void flush(void) {
    if (!connection.backlog_size) return;
    if (!descriptor_is_ours(&connection.socket)) return zmtp_close(true);
    ssize_t sent = send(connection.socket.fd, connection.backlog, connection.backlog_size, MSG_NOSIGNAL | MSG_DONTWAIT);
    if (sent < 0 && errno != EAGAIN) return zmtp_close(true);
    if (sent > 0) memmove(connection.backlog, connection.backlog + sent, connection.backlog_size -= (size_t)sent);
    if (connection.backlog_size) return;
    free(connection.backlog);
    connection.backlog = NULL;
}

static int connect_to_own_user(const char *path) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (strlen(path) >= sizeof address.sun_path) return ENAMETOOLONG;
    strcpy(address.sun_path, path);
    pause_main_thread();
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0 || descriptor_adopt(&connection.socket, fd) < 0) return errno;
    struct ucred peer;
    socklen_t size = sizeof peer;
    if (connect(connection.socket.fd, (struct sockaddr *)&address, sizeof address) < 0 ||
        getsockopt(connection.socket.fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) < 0)
        return errno;
    return peer.uid == geteuid() ? 0 : EPERM;
}

int zmtp_connect(const char *path) {
    int code = connect_to_own_user(path);
    if (code) return zmtp_close(true), code;
    queue(greeting, sizeof greeting);
    queue(ready, sizeof ready - 1);
    flush();
    return 0;
}

void zmtp_send(Bytes head, Bytes body) {
    if (!connection.is_ready) return;
    uint64_t size = __builtin_bswap64(head.size + body.size);
    queue(&(char){LONG}, 1);
    queue(&size, sizeof size);
    queue(head.data, head.size);
    queue(body.data, body.size);
    flush();
}

static ZmtpEvent drop(const char *why) {
    problem_report(PROBLEM_DAEMON, "dropped the connection: %s", why);
    zmtp_close(true);
    return ZMTP_NOTHING;
}

static bool begins_with(Bytes body, const char *text) {
    return body.size >= strlen(text) && memcmp(body.data, text, strlen(text)) == 0;
}

/* Takes what is whole in `incoming`, up to the first thing to tell. */
static ZmtpEvent parse(Bytes *message) {
    for (;;) {
        const unsigned char *next = incoming + connection.taken;
        size_t left = connection.received - connection.taken;
        if (!left) return ZMTP_NOTHING;
        if (!connection.is_greeted) {
            bool is_whole = left >= GREETING_BYTES;
            if (next[0] != 0xff ||
                (is_whole && (!(next[9] & 1) || next[10] < 3 || memcmp(next + 12, greeting + 12, 20))))
                return drop("the server does not speak ZMTP 3");
            if (!is_whole) return ZMTP_NOTHING;
            connection.taken += GREETING_BYTES;
            connection.is_greeted = true;
            continue;
        }
        size_t start = next[0] & LONG ? 9 : 2;
        if (left < start) return ZMTP_NOTHING;
        uint64_t size = 0;
        for (size_t i = 1; i < start; i++) size = size << 8 | next[i];
        if (next[0] > (MORE | LONG | COMMAND) || size > sizeof incoming - start)
            return drop("a frame has unknown flags, or is too large");
        if (left < start + size) return ZMTP_NOTHING;
        connection.taken += start + size;
        *message = (Bytes){(const char *)next + start, size};
        if (!(next[0] & COMMAND))
            return next[0] & MORE || !connection.is_ready ? drop("a message came in parts, or before the handshake")
                                                          : ZMTP_MESSAGE;
        if (begins_with(*message, "\005ERROR")) return drop("the server refused the handshake");
        if (!connection.is_ready && begins_with(*message, "\005READY")) return connection.is_ready = true, ZMTP_READY;
    }
}

ZmtpEvent zmtp_receive(Bytes *message) {
    flush();
    ZmtpEvent event = parse(message);
    if (event != ZMTP_NOTHING || connection.socket.fd < 0) return event;
    memmove(incoming, incoming + connection.taken, connection.received -= connection.taken);
    connection.taken = 0;
    if (!descriptor_is_ours(&connection.socket)) return zmtp_close(true), ZMTP_NOTHING;
    size_t room = sizeof incoming - connection.received;
    ssize_t size = recv(connection.socket.fd, incoming + connection.received, room, MSG_DONTWAIT);
    if (size == 0 || (size < 0 && errno != EAGAIN)) zmtp_close(true); /* the daemon has left */
    if (size > 0) connection.received += (size_t)size;
    return parse(message);
}
