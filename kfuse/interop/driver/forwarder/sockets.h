/* The way to a daemon's socket, which daemon.py describes. It needs _GNU_SOURCE. */
#ifndef KFUSE_SOCKETS_H
#define KFUSE_SOCKETS_H

#include <fcntl.h>
#include <stddef.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

/* Return a connection to this user's daemon, or -1. Its number is high, so the program's files get their usual ones. */
static inline int kfuse_connect(const char *name) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    size_t length = strlen(name);
    if (length >= sizeof address.sun_path) return -1;
    memcpy(address.sun_path + 1, name, length);
    int low = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), high = -1;
    if (low < 0) return -1;
    struct ucred peer;
    socklen_t size = sizeof peer;
    if (!connect(low, (struct sockaddr *)&address, (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + length)) &&
        !getsockopt(low, SOL_SOCKET, SO_PEERCRED, &peer, &size) && peer.uid == geteuid())
        high = fcntl(low, F_DUPFD_CLOEXEC, 200);
    close(low);
    return high;
}

#endif
